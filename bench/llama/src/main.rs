//! The peers that are built for this very CPU: llama.cpp, ggml, and loops that find its limits.

mod bandwidth;
mod batch;
mod chain;
#[path = "../../src/language.rs"]
mod language;
mod model;
mod peak;
#[path = "../../src/protocol.rs"]
mod protocol;
mod speculation;

use std::ffi::{CStr, c_char, c_void};

use anyhow::{Result, bail, ensure};
use llama_cpp_sys_2 as sys;
use serde_json::json;

use crate::{
    model::{ALONE, Model},
    protocol::number,
};

/// Drops all but errors: the rest is hundreds of lines for each model.
unsafe extern "C" fn log(level: sys::ggml_log_level, text: *const c_char, _: *mut c_void) {
    if level == sys::GGML_LOG_LEVEL_ERROR {
        // SAFETY: llama.cpp passes a C string that lasts for the call.
        eprint!("{}", unsafe { CStr::from_ptr(text) }.to_string_lossy());
    }
}

fn versions() -> serde_json::Value {
    // SAFETY: each function returns a C string in static storage, and it is copied at once.
    let text = |get: unsafe extern "C" fn() -> *const c_char| unsafe {
        CStr::from_ptr(get()).to_string_lossy().trim().to_owned()
    };
    json!({
        "llama.cpp": text(sys::llama_version),
        "ggml": text(sys::ggml_version),
        "system_info": text(sys::llama_print_system_info),
    })
}

fn main() -> Result<()> {
    // SAFETY: nothing else has used llama.cpp yet, and `log` ignores its null data.
    let has_avx2 = unsafe {
        sys::llama_log_set(Some(log), std::ptr::null_mut());
        sys::llama_backend_init();
        sys::ggml_cpu_has_avx2() != 0
    };
    ensure!(
        has_avx2,
        "ggml was built without AVX2, so it is no fair baseline\n  help: build with RUSTFLAGS=\"-C target-cpu=native\" on a CPU that has it"
    );
    let args: Vec<String> = std::env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["versions"] => println!("{}", versions()),
        ["quantize", source, output, blocks] => model::quantize(source, output, blocks)?,
        ["tokenize", file, text] => {
            println!(
                "{}",
                json!(Model::open(file, 1, ALONE)?.tokenize(&std::fs::read_to_string(text)?)?)
            );
        }
        ["language", file, threads] => {
            language::serve(Model::open(file, number(threads)?, ALONE)?)?
        }
        ["language", file, threads, context] => {
            language::serve(Model::open(file, number(threads)?, [number(context)?, 1])?)?;
        }
        ["batch", file, threads, sequences] => {
            batch::serve(file, number(threads)?, number(sequences)?)?
        }
        ["speculate", file, draft, threads] => speculation::serve(file, draft, number(threads)?)?,
        ["first-token", file, threads, prompt] => {
            println!("{}", Model::open(file, number(threads)?, ALONE)?.next_piece(prompt)?);
        }
        ["chain", file, threads, layout] => chain::serve(file, number(threads)?, layout)?,
        ["read", bytes, threads] => bandwidth::serve_read(number(bytes)?, number(threads)?)?,
        ["copy", bytes, threads] => bandwidth::serve_copy(number(bytes)?, number(threads)?)?,
        ["peak", bits, threads] => peak::serve(number(bits)?, number(threads)?)?,
        _ => bail!("unknown job {args:?}\n  help: `make bench` runs this program"),
    }
    Ok(())
}
