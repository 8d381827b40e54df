//! Greedy answers with llama.cpp's own speculation, or with none.

use std::ffi::{CString, c_char};

use anyhow::{Result, bail, ensure};
use llama_cpp_sys_2 as sys;
use serde_json::json;

use crate::{
    model::{ALONE, Model},
    protocol::{self, numbers},
};

unsafe extern "C" {
    fn speculate(
        target: *mut sys::llama_context,
        draft: *mut sys::llama_context,
        method: *const c_char,
        lengths: &[i32; 2],
        prompt: *const i32,
        prompt_len: i32,
        out: *mut i32,
        most: i32,
        seconds: &mut f64,
    ) -> i32;
}

/// A case is a method as `--spec-type` names it. It has the lengths of an n-gram and its draft, the most tokens, and a prompt.
pub fn serve(file: &str, draft: &str, threads: i32) -> Result<()> {
    let [target, draft] = [Model::open(file, threads, ALONE)?, Model::open(draft, threads, ALONE)?];
    protocol::serve(|method, args| {
        let &[gram, length, most @ (1..), ref prompt @ ..] = &numbers::<i32>(args)?[..] else {
            bail!("{method} needs more")
        };
        let draft = if method.starts_with("draft") { draft.context } else { std::ptr::null_mut() };
        let (name, mut out, mut seconds) = (CString::new(method)?, vec![0; most as usize], 0.0);
        // SAFETY: the contexts are valid, and both buffers come with their lengths.
        let count = unsafe {
            let len = prompt.len().try_into()?;
            speculate(
                target.context,
                draft,
                name.as_ptr(),
                &[gram, length],
                prompt.as_ptr(),
                len,
                out.as_mut_ptr(),
                most,
                &mut seconds,
            )
        };
        ensure!(count > 0, "llama.cpp failed with {method}");
        Ok(json!({ "seconds": seconds, "tokens": count - 1, "result": out[..count as usize] }))
    })
}
