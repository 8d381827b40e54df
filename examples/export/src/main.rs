//! A linear classifier as a package: `zmlc compile examples/export --weights FILE -o out.zmlc`,
//! where FILE holds `weight` (classes by features) and `bias`.

use std::process::ExitCode;

use zmlc::prelude::*;

#[derive(Module)]
struct Classifier {
    #[axes(class, d)]
    weight: Tensor,
    #[axes(class)]
    bias: Tensor,
}

impl Classifier {
    fn forward(&self, features: Tensor) -> Tensor {
        (self.weight.dot(features, "d") + self.bias).argmax("class")
    }
}

fn main() -> ExitCode {
    zmlc::export_main(|builder| {
        let model = Classifier::from_weights(&builder.given_weights()?)?;
        let program = trace(&model, Classifier::forward, shape![d = model.weight.dim("d"); f32])?;
        builder.entry(
            "classify",
            &program.with_input_names(["features"])?.with_output_names(["class"])?,
        );
        Ok(())
    })
}
