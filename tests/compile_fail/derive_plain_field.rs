use zmlc::prelude::*;

struct Mode;

#[derive(Module)]
struct Layer {
    mode: Mode,
}

fn main() {}
