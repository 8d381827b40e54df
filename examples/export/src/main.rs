//! A linear classifier as a package: `zmlc compile examples/export --weights FILE -o out.zmlc`,
//! where FILE holds `weight` (classes by features) and `bias`. With `--dim rows=1,8 --batch rows` it
//! takes any number of rows of features.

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
        let (d, mut programs) = (model.weight.dim("d"), Vec::new());
        for sizes in builder.given_dims(&["rows"])?.combinations() {
            let features = match sizes.get("rows") {
                Some(&rows) => shape![rows = rows, d = d; f32],
                None => shape![d = d; f32],
            };
            let program = trace(&model, Classifier::forward, features)?;
            programs.push(program.with_input_names(["features"])?.with_output_names(["class"])?);
        }
        builder.buckets("classify", &programs);
        Ok(())
    })
}
