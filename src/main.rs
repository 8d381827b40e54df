//! The `zmlc` program.

fn main() -> std::process::ExitCode {
    zmlc::cli::main()
}
