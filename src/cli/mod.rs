//! The command line. Results go to stdout and everything else to stderr.

mod arg_names;
mod bench;
mod bundle;
mod cache;
mod check;
mod compile;
mod completions;
mod console;
mod convert;
mod devices;
pub(crate) mod export;
mod inputs;
mod inspect;
mod package;
pub(crate) mod plugin;
mod pytorch;
mod remarks;
mod run;
mod serve;
mod shelf;
mod stablehlo;
mod stdin;
mod targets;
mod tasks;
mod verify;
mod worker;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// Compiles models ahead of time into one file, and runs such files.
#[derive(Parser)]
#[command(name = "zmlc", version = env!("ZMLC_VERSION"), after_help = AFTER_HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

const AFTER_HELP: &str = "\
Examples:
  zmlc compile hf://HuggingFaceTB/SmolLM2-135M-Instruct -o smol.zmlc
  zmlc generate smol.zmlc --chat --prompt \"Why is the sky blue?\"

Environment:
  ZMLC_HOME               where plugins and the compile cache live
  ZMLC_SNAPSHOT_LIMIT     the most room for the copies of artifacts that processes share, such as 20GB
  ZMLC_PLATFORM           cpu, cuda, rocm or tpu, instead of auto-selection
  ZMLC_<PLATFORM>_PLUGIN  the path of another build of a plugin
  ZMLC_THREADS            the number of CPU threads
  ZMLC_KERNEL_ISA         portable, avx2, avx512bw, avx512, amx, or on Arm neon, dotprod or bfdot: the most that the CPU kernels may use
  ZMLC_VISIBLE_GPUS       the GPUs to use, such as 0,2; see also ZMLC_GPU_MEMORY_FRACTION and ZMLC_GPU_PREALLOCATE
  ZMLC_LOG                error, warn, info (the default) or debug";

#[derive(Subcommand)]
enum Command {
    Compile(compile::Args),
    Run(run::Args),
    Check(check::Args),
    Bench(bench::Args),
    Generate(tasks::generate::Args),
    Chat(tasks::chat::Args),
    Embed(tasks::embed::Args),
    Classify(tasks::classify::Args),
    Rerank(tasks::rerank::Args),
    Detect(tasks::detect::Args),
    Transcribe(tasks::transcribe::Args),
    Serve(serve::Args),
    Inspect(inspect::Args),
    Verify(verify::Args),
    Bundle(bundle::Args),
    Convert(convert::Args),
    Devices(devices::Args),
    Targets(targets::Args),
    /// Inspect and empty the compile cache
    #[command(subcommand, after_help = "Example:\n  zmlc cache clean")]
    Cache(cache::Command),
    /// Install and list PJRT plugins
    #[command(subcommand, after_help = "Examples:\n  zmlc plugin install cpu\n  zmlc plugin list")]
    Plugin(plugin::Command),
    Completions(completions::Args),
}

/// The tree of commands and their arguments.
pub fn command() -> clap::Command {
    Cli::command()
}

/// Runs `command` on the process's arguments.
fn parse_and_run<P: Parser>(command: impl FnOnce(P) -> anyhow::Result<()>) -> ExitCode {
    let matches = P::command().get_matches();
    let args = P::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    console::run(|| stdin::prepare(&matches).and_then(|()| command(args)))
}

/// Exits with 0 when done, 1 on failure and 2 on wrong usage.
pub fn main() -> ExitCode {
    parse_and_run(|Cli { command }| match command {
        Command::Compile(args) => compile::run(&args),
        Command::Run(args) => run::run(&args),
        Command::Check(args) => check::run(&args),
        Command::Bench(args) => bench::run(&args),
        Command::Generate(args) => tasks::generate::run(&args),
        Command::Chat(args) => tasks::chat::run(&args),
        Command::Embed(args) => tasks::embed::run(&args),
        Command::Classify(args) => tasks::classify::run(&args),
        Command::Rerank(args) => tasks::rerank::run(&args),
        Command::Detect(args) => tasks::detect::run(&args),
        Command::Transcribe(args) => tasks::transcribe::run(&args),
        Command::Serve(args) => serve::run(&args),
        Command::Bundle(args) => bundle::run(&args),
        Command::Cache(command) => cache::run(&command),
        Command::Convert(args) => convert::run(&args),
        Command::Inspect(args) => inspect::run(&args),
        Command::Verify(args) => verify::run(&args),
        Command::Devices(args) => devices::run(&args),
        Command::Targets(args) => targets::run(&args),
        Command::Plugin(command) => plugin::run(&command),
        Command::Completions(args) => completions::run(&args),
    })
}
