//! The model. It does not mention a batch axis, so it serves one image or many.

use zmlc::prelude::*;

#[derive(Module)]
pub struct Mnist {
    fc1: Layer,
    fc2: Layer,
}

#[derive(Module)]
struct Layer {
    #[axes(out, d)]
    weight: Tensor,
    #[axes(out)]
    bias: Tensor,
}

impl Layer {
    fn forward(&self, x: Tensor) -> Tensor {
        (x.dot(self.weight, "d") + self.bias).relu().rename("out", "d")
    }
}

impl Mnist {
    pub fn forward(&self, image: Tensor) -> Tensor {
        let x = image.merge(["h", "w"], "d").convert(DType::F32);
        self.fc2.forward(self.fc1.forward(x)).argmax("d").convert(DType::U8)
    }
}
