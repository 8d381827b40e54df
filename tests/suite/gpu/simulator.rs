//! Stands in for XLA's call of a PTX kernel, on the CPU.

use serde::{Deserialize, Serialize};
use zmlc::runtime::custom::{AnyIn, AnyOut, CustomOp, OpError};
use zmlc_simulator::Buffer;

/// It edits each kernel's text before it runs.
pub struct Simulator(pub fn(&str) -> String);

impl Default for Simulator {
    fn default() -> Simulator {
        Simulator(str::to_owned)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Launch {
    name: String,
    kernel_data: String,
    grid_x: usize,
    block_x: usize,
}

impl CustomOp for Simulator {
    const NAME: &'static str = "__gpu$xla.gpu.ptx";
    type Inputs<'a> = Vec<AnyIn<'a>>;
    type Outputs<'a> = Vec<AnyOut<'a>>;
    type Attributes = Launch;

    fn cpu(
        &self,
        inputs: Vec<AnyIn<'_>>,
        mut outputs: Vec<AnyOut<'_>>,
        launch: Launch,
    ) -> Result<(), OpError> {
        let (mut buffers, count) =
            (Vec::from_iter(inputs.iter().map(|it| Buffer::Input(it.bytes()))), outputs.len());
        for (at, bytes) in outputs.iter_mut().map(AnyOut::bytes_mut).enumerate() {
            // This kernel's further outputs are its last inputs, in place.
            buffers.push(if launch.name == "zmlc_attend" && at > 0 {
                bytes.copy_from_slice(inputs[inputs.len() + at - count].bytes());
                Buffer::InPlace(bytes)
            } else {
                Buffer::Output(bytes)
            });
        }
        let outcome = zmlc_simulator::run(
            &self.0(&launch.kernel_data),
            [launch.grid_x, launch.block_x],
            buffers,
        );
        Ok(outcome.map_err(|fault| format!("{}: {fault}", launch.name))?)
    }
}
