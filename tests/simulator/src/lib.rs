//! Runs the PTX of zmlc's CUDA kernels on the CPU, as NVIDIA's manual defines those instructions.
//!
//! Each warp runs alone until a barrier. A race does not have to show in a result to be found, since
//! every access is compared with the earlier ones that no barrier has put before it.

mod code;
mod memory;
mod scalar;
mod tensor;
mod warp;

use self::{code::Code, memory::Memory, warp::Warp};

const LANES: usize = 32;

/// A register of each thread in a warp.
type Lanes = [u64; LANES];

/// What a card would do wrong, or refuse.
type Fault = String;

/// A kernel's parameter.
pub enum Buffer<'a> {
    /// It must not be written.
    Input(&'a [u8]),
    /// All of it must be written, and none of it read before that.
    Output(&'a mut [u8]),
    /// It may be read and written.
    InPlace(&'a mut [u8]),
}

/// Runs the one entry of `ptx` in so many blocks of so many threads. An error names the fault and its line.
pub fn run(
    ptx: &str,
    [blocks, threads]: [usize; 2],
    buffers: Vec<Buffer<'_>>,
) -> Result<(), Fault> {
    let code = Code::parse(ptx)?;
    if code.parameters != buffers.len() {
        return Err(format!("it takes {} buffers, and got {}", code.parameters, buffers.len()));
    }
    let mut memory = Memory::new(buffers);
    let mut warps = Vec::from_iter((0..threads / LANES).map(|at| Warp::new(at, code.registers)));
    for block in 0..blocks {
        memory.begin_block(code.shared);
        warps.iter_mut().for_each(|warp| warp.restart(block));
        while warps[0].next < code.steps.len() {
            for warp in &mut warps {
                warp.run(&code, &mut memory).map_err(|fault| {
                    format!("{fault}, at `{}` in block {block}", code.steps[warp.next - 1].line)
                })?;
            }
            if warps.iter().any(|it| it.next != warps[0].next) {
                return Err(format!("a warp of block {block} missed a barrier"));
            }
            memory.barrier();
        }
    }
    memory.finish()
}
