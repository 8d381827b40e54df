//! A GGUF model in llama.cpp, with its defaults for repacking, flash attention and the cache's type.

use std::ffi::CString;

use anyhow::{Result, bail, ensure};
use llama_cpp_sys_2 as sys;
use serde_json::json;

use crate::language::{LanguageModel, argmax};

/// A context that is long enough, for one sequence.
pub const ALONE: [u32; 2] = [2048, 1];
/// The most tokens that llama.cpp takes in one call by default.
const BATCH: usize = 2048;

/// Does what `llama-quantize --allow-requantize SOURCE OUTPUT BLOCKS` does.
pub fn quantize(source: &str, output: &str, blocks: &str) -> Result<()> {
    let ftype = match blocks {
        "q4_0" => sys::LLAMA_FTYPE_MOSTLY_Q4_0,
        "q8_0" => sys::LLAMA_FTYPE_MOSTLY_Q8_0,
        "q4_k_m" => sys::LLAMA_FTYPE_MOSTLY_Q4_K_M,
        "q4_1" => sys::LLAMA_FTYPE_MOSTLY_Q4_1,
        "q5_0" => sys::LLAMA_FTYPE_MOSTLY_Q5_0,
        "q5_1" => sys::LLAMA_FTYPE_MOSTLY_Q5_1,
        "q2_k" => sys::LLAMA_FTYPE_MOSTLY_Q2_K,
        "q3_k_s" => sys::LLAMA_FTYPE_MOSTLY_Q3_K_S,
        "iq4_nl" => sys::LLAMA_FTYPE_MOSTLY_IQ4_NL,
        "iq4_xs" => sys::LLAMA_FTYPE_MOSTLY_IQ4_XS,
        "mxfp4_moe" => sys::LLAMA_FTYPE_MOSTLY_MXFP4_MOE,
        "f16" => sys::LLAMA_FTYPE_MOSTLY_F16,
        "bf16" => sys::LLAMA_FTYPE_MOSTLY_BF16,
        _ => bail!("cannot quantize to {blocks}"),
    };
    let (from, to) = (CString::new(source)?, CString::new(output)?);
    // SAFETY: the paths and the parameters outlive the call.
    let status = unsafe {
        let params = sys::llama_model_quantize_params {
            ftype,
            allow_requantize: true,
            ..sys::llama_model_quantize_default_params()
        };
        sys::llama_model_quantize(from.as_ptr(), to.as_ptr(), &params)
    };
    ensure!(status == 0, "llama.cpp cannot quantize {source}");
    Ok(())
}

/// The pointers are valid until the process ends.
pub struct Model {
    model: *mut sys::llama_model,
    vocabulary: *const sys::llama_vocab,
    pub context: *mut sys::llama_context,
}

impl Model {
    pub fn open(file: &str, threads: i32, [context, sequences]: [u32; 2]) -> Result<Model> {
        let path = CString::new(file)?;
        // SAFETY: the path outlives the call, and each pointer is checked before it is used.
        unsafe {
            let model =
                sys::llama_model_load_from_file(path.as_ptr(), sys::llama_model_default_params());
            ensure!(!model.is_null(), "llama.cpp cannot load {file}");
            let params = sys::llama_context_params {
                n_ctx: context * sequences,
                n_seq_max: sequences,
                n_threads: threads,
                n_threads_batch: threads,
                ..sys::llama_context_default_params()
            };
            let context = sys::llama_init_from_model(model, params);
            ensure!(!context.is_null(), "llama.cpp cannot make a context for {file}");
            // llama.cpp's own programs attach a pool too; without one, each step would make its own.
            let pool = sys::ggml_threadpool_new(&mut sys::ggml_threadpool_params_default(threads));
            sys::llama_attach_threadpool(context, pool, pool);
            Ok(Model { model, vocabulary: sys::llama_model_get_vocab(model), context })
        }
    }

    pub fn tokenize(&self, text: &str) -> Result<Vec<i32>> {
        // A token has at least one byte, and a model may add one at each end.
        let mut ids = vec![0; text.len() + 2];
        let (len, room) = (text.len().try_into()?, ids.len().try_into()?);
        // SAFETY: both buffers come with their lengths.
        let count = unsafe {
            let text = text.as_ptr().cast();
            sys::llama_tokenize(self.vocabulary, text, len, ids.as_mut_ptr(), room, true, false)
        };
        ensure!(count > 0, "the text has no tokens");
        ids.truncate(count as usize);
        Ok(ids)
    }

    /// The text of the likeliest token after `prompt`.
    pub fn next_piece(&mut self, prompt: &str) -> Result<String> {
        let (id, mut piece) = (argmax(self.feed(&self.tokenize(prompt)?)?), [0u8; 256]);
        // SAFETY: the id is in the vocabulary, and the buffer comes with its length.
        let len = unsafe {
            let room = piece.len() as i32;
            sys::llama_token_to_piece(
                self.vocabulary,
                id,
                piece.as_mut_ptr().cast(),
                room,
                0,
                false,
            )
        };
        Ok(String::from_utf8_lossy(&piece[..len.try_into()?]).into_owned())
    }

    /// Runs `ids` as one batch, for the logits after all of them or after only the last.
    fn decode(&mut self, ids: &[i32], all_logits: bool) -> Result<()> {
        let (mut ids, mut wanted) = (ids.to_vec(), vec![1i8; ids.len()]);
        // SAFETY: the batch points at `ids` and `wanted`, which are equally long and outlive the call.
        let status = unsafe {
            let mut batch = sys::llama_batch_get_one(ids.as_mut_ptr(), ids.len().try_into()?);
            if all_logits {
                batch.logits = wanted.as_mut_ptr();
            }
            sys::llama_decode(self.context, batch)
        };
        ensure!(status == 0, "llama_decode failed with {status}");
        Ok(())
    }

    /// Runs tokens of several sequences as one batch. Each is an id, its position, its sequence, and whether its logits are wanted.
    pub fn decode_together(&mut self, tokens: &[(i32, usize, usize, bool)]) -> Result<()> {
        let mut ids: Vec<i32> = tokens.iter().map(|token| token.0).collect();
        let mut positions: Vec<i32> = tokens.iter().map(|token| token.1 as i32).collect();
        let mut sequences: Vec<i32> = tokens.iter().map(|token| token.2 as i32).collect();
        let mut lists: Vec<*mut i32> = sequences.iter_mut().map(std::ptr::from_mut).collect();
        let mut wanted: Vec<i8> = tokens.iter().map(|token| token.3.into()).collect();
        let mut counts = vec![1; tokens.len()];
        // SAFETY: the batch points at vectors which have an item for each token and outlive the call.
        let status = unsafe {
            let mut batch = sys::llama_batch_get_one(ids.as_mut_ptr(), ids.len().try_into()?);
            (batch.pos, batch.logits) = (positions.as_mut_ptr(), wanted.as_mut_ptr());
            (batch.n_seq_id, batch.seq_id) = (counts.as_mut_ptr(), lists.as_mut_ptr());
            sys::llama_decode(self.context, batch)
        };
        ensure!(status == 0, "llama_decode failed with {status}");
        Ok(())
    }

    /// The logits after a token of the latest batch; -1 is its last.
    pub fn logits(&self, index: i32) -> Result<&[f32]> {
        // SAFETY: a row that is not null has a float for each token of the vocabulary, and lasts
        // until the next batch, which takes `&mut self`.
        unsafe {
            let row = sys::llama_get_logits_ith(self.context, index);
            ensure!(!row.is_null(), "llama.cpp has no logits for token {index}");
            Ok(std::slice::from_raw_parts(row, sys::llama_vocab_n_tokens(self.vocabulary) as usize))
        }
    }
}

impl LanguageModel for Model {
    fn truncate(&mut self, len: usize) {
        // SAFETY: the context is valid.
        unsafe {
            let memory = sys::llama_get_memory(self.context);
            match len {
                0 => sys::llama_memory_clear(memory, false),
                _ => _ = sys::llama_memory_seq_rm(memory, 0, len as i32, -1),
            }
        }
    }

    fn feed(&mut self, ids: &[i32]) -> Result<&[f32]> {
        ids.chunks(BATCH).try_for_each(|chunk| self.decode(chunk, false))?;
        self.logits(-1)
    }

    fn feed_each(&mut self, ids: &[i32], mut visit: impl FnMut(usize, &[f32])) -> Result<()> {
        self.decode(ids, true)?;
        for at in 0..ids.len() {
            visit(at, self.logits(at as i32)?);
        }
        Ok(())
    }

    fn sizes(&self) -> serde_json::Value {
        // SAFETY: the model is valid.
        json!({ "weight_bytes": unsafe { sys::llama_model_size(self.model) } })
    }
}
