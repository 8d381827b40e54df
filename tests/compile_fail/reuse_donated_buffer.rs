use zmlc::prelude::*;

fn step_twice(step: &Executable, cache: Buffer) {
    let _ = step.call(cache);
    let _ = step.call(cache);
}

fn main() {}
