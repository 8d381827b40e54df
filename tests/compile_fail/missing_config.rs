use zmlc::prelude::*;

struct Config;

#[derive(Module)]
#[module(config = Config)]
struct Layer;

fn load(weights: &Weights) {
    let _ = Layer::from_weights(weights);
}

fn main() {}
