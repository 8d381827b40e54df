//! `zmlc convert`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use zmlc_runtime::Weights;

use super::compile::same_file;

/// Write any weights as one safetensors or .npz file of dense tensors; quantized blocks become f32
#[derive(clap::Args)]
#[command(after_help = "Example:\n  zmlc convert checkpoint.pt -o model.safetensors")]
pub(super) struct Args {
    /// A weights file, a sharded index, a model folder or hf://org/name
    #[arg(value_parser = super::stdin::or_path())]
    weights: PathBuf,
    /// The file to write; an existing one is replaced only on success
    #[arg(short, long, value_name = "OUT.safetensors")]
    output: PathBuf,
}

pub(super) fn run(Args { weights, output }: &Args) -> Result<()> {
    // Whatever in the input is not a tensor would be lost.
    ensure!(!same_file(weights, output), "the output {} is also the input", output.display());
    let weights = Weights::open(weights)?;
    weights.save(output)?;
    tracing::info!("wrote {} tensors to {}", weights.len(), output.display());
    Ok(())
}
