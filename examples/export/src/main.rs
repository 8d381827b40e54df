//! A linear classifier as a package: `zmlc compile examples/export --weights FILE -o out.zmlc`,
//! where FILE holds `weight` (classes by features) and `bias`. With `--dim rows=1..1000` it
//! takes that many rows of features.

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
        let (d, rows) = (model.weight.dim("d"), builder.given_sizes("rows"));
        let shapes = rows.iter().map(|&rows| shape![rows = rows, d = d; f32]);
        let mut programs = Vec::new();
        for features in shapes.chain(rows.is_empty().then(|| shape![d = d; f32])) {
            let program = trace(&model, Classifier::forward, features)?;
            programs.push(program.with_input_names(["features"])?.with_output_names(["class"])?);
        }
        builder.buckets("classify", &programs);
        Ok(())
    })
}
