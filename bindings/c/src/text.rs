//! Generating and embedding text.

use std::{ffi::c_char, mem::MaybeUninit};

use zmlc_bindings::finish_name;
use zmlc_text::{
    ChatOptions, Embedder, EngineOptions, GenerateOptions, Generation, Generator, Message,
};

use crate::{
    error::{Result, free, guarded, wrong, zmlc_error},
    model::zmlc_model,
    pointers::{given, hand_over, items, room, text},
};

/// A language model.
pub struct zmlc_generator(Generator);

/// How to choose tokens, and when to stop. The default is greedy.
#[derive(Default)]
pub struct zmlc_generate_options {
    options: GenerateOptions,
    schema: Option<serde_json::Value>,
}

/// One text in the making.
pub struct zmlc_stream {
    generation: Generation,
    piece: String,
}

/// One turn of a conversation.
#[repr(C)]
pub struct zmlc_message {
    /// "system", "user" or "assistant".
    pub role: *const c_char,
    /// It stays text, even if it spells a special token.
    pub content: *const c_char,
}

/// A text embedding model.
pub struct zmlc_embedder(Embedder);

/// Fails if the model is no text generator.
#[unsafe(no_mangle)]
pub extern "C" fn zmlc_generator_new(
    model: Option<&zmlc_model>,
    out: Option<&mut MaybeUninit<Box<zmlc_generator>>>,
) -> Option<Box<zmlc_error>> {
    guarded(|| {
        hand_over(out, || Ok(zmlc_generator(Generator::new(&given("model", model)?.loaded)?)))
    })
}

/// Likewise with a `draft`, which is a smaller model with the same tokens, and with the most bytes for the cache.
/// NULL and 0 choose the defaults. The draft may be freed at once.
#[unsafe(no_mangle)]
pub extern "C" fn zmlc_generator_new_with(
    model: Option<&zmlc_model>,
    draft: Option<&zmlc_generator>,
    cache_memory: u64,
    out: Option<&mut MaybeUninit<Box<zmlc_generator>>>,
) -> Option<Box<zmlc_error>> {
    let options = draft.iter().fold(EngineOptions::default(), |it, draft| it.draft(&draft.0));
    let options = if cache_memory == 0 { options } else { options.cache_memory(cache_memory) };
    guarded(|| {
        hand_over(out, || {
            Ok(zmlc_generator(Generator::with_options(&given("model", model)?.loaded, &options)?))
        })
    })
}

/// Frees a generator.
#[unsafe(no_mangle)]
pub extern "C" fn zmlc_generator_free(generator: Option<Box<zmlc_generator>>) {
    free(generator);
}

/// The defaults.
#[unsafe(no_mangle)]
pub extern "C" fn zmlc_generate_options_new(
    out: Option<&mut MaybeUninit<Box<zmlc_generate_options>>>,
) -> Option<Box<zmlc_error>> {
    guarded(|| hand_over(out, || Ok(zmlc_generate_options::default())))
}

fn change(
    options: Option<&mut zmlc_generate_options>,
    with: impl FnOnce(GenerateOptions) -> Result<GenerateOptions>,
) -> Option<Box<zmlc_error>> {
    guarded(|| {
        let options = &mut given("options", options)?.options;
        with(options.clone()).map(|changed| *options = changed)
    })
}

/// Stops after this many tokens.
#[unsafe(no_mangle)]
pub extern "C" fn zmlc_generate_options_set_max_tokens(
    options: Option<&mut zmlc_generate_options>,
    count: usize,
) -> Option<Box<zmlc_error>> {
    change(options, |it| Ok(it.max_tokens(count)))
}

/// Samples among only the best tokens.
#[unsafe(no_mangle)]
pub extern "C" fn zmlc_generate_options_set_top_k(
    options: Option<&mut zmlc_generate_options>,
    count: usize,
) -> Option<Box<zmlc_error>> {
    change(options, |it| Ok(it.top_k(count)))
}

/// Makes sampling repeatable.
#[unsafe(no_mangle)]
pub extern "C" fn zmlc_generate_options_set_seed(
    options: Option<&mut zmlc_generate_options>,
    seed: u64,
) -> Option<Box<zmlc_error>> {
    change(options, |it| Ok(it.seed(seed)))
}

/// Whether steps also check guesses of later tokens, which changes only the speed. By default they do while that pays.
#[unsafe(no_mangle)]
pub extern "C" fn zmlc_generate_options_set_speculate(
    options: Option<&mut zmlc_generate_options>,
    speculates: bool,
) -> Option<Box<zmlc_error>> {
    change(options, |it| Ok(it.speculate(speculates)))
}

/// Has `zmlc_stream_token` report log-probabilities.
#[unsafe(no_mangle)]
pub extern "C" fn zmlc_generate_options_set_log_probs(
    options: Option<&mut zmlc_generate_options>,
) -> Option<Box<zmlc_error>> {
    change(options, |it| Ok(it.log_probs(0)))
}

/// `name` is "temperature", "top_p", "min_p", "repetition_penalty", "frequency_penalty" or "presence_penalty".
/// The value is checked when a stream starts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zmlc_generate_options_set_number(
    options: Option<&mut zmlc_generate_options>,
    name: *const c_char,
    value: f64,
) -> Option<Box<zmlc_error>> {
    // SAFETY: the header's rules.
    change(options, |it| Ok(zmlc_bindings::with_number(it, unsafe { text("name", name) }?, value)?))
}

/// Stops just before this text. There may be several.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zmlc_generate_options_add_stop(
    options: Option<&mut zmlc_generate_options>,
    stop: *const c_char,
) -> Option<Box<zmlc_error>> {
    // SAFETY: the header's rules.
    change(options, |it| Ok(it.stop(unsafe { text("stop", stop) }?)))
}

/// Writes JSON that fits this schema.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zmlc_generate_options_set_json_schema(
    options: Option<&mut zmlc_generate_options>,
    schema: *const c_char,
) -> Option<Box<zmlc_error>> {
    guarded(|| {
        // SAFETY: the header's rules.
        let schema = serde_json::from_str(unsafe { text("schema", schema) }?);
        let schema = schema.map_err(|cause| wrong(format!("`schema` is not JSON: {cause}")))?;
        given("options", options).map(|it| it.schema = Some(schema))
    })
}

/// Frees them.
#[unsafe(no_mangle)]
pub extern "C" fn zmlc_generate_options_free(options: Option<Box<zmlc_generate_options>>) {
    free(options);
}

fn start(
    generator: &Generator,
    prompt: &[u32],
    options: Option<&zmlc_generate_options>,
) -> Result<zmlc_stream> {
    let defaults = zmlc_generate_options::default();
    let zmlc_generate_options { options, schema } = options.unwrap_or(&defaults);
    let constraint = schema.as_ref().map(|it| generator.json_schema(it)).transpose()?;
    let options = constraint.iter().fold(options.clone(), GenerateOptions::constraint);
    Ok(zmlc_stream { generation: generator.generate(prompt, &options)?, piece: String::new() })
}

/// Starts to continue a text. `options` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zmlc_generator_generate(
    generator: Option<&zmlc_generator>,
    prompt: *const c_char,
    options: Option<&zmlc_generate_options>,
    out: Option<&mut MaybeUninit<Box<zmlc_stream>>>,
) -> Option<Box<zmlc_error>> {
    guarded(|| {
        // SAFETY: the header's rules.
        let (generator, prompt) =
            (&given("generator", generator)?.0, unsafe { text("prompt", prompt) }?);
        hand_over(out, || start(generator, &generator.prompt(prompt)?, options))
    })
}

/// Starts to answer a conversation, through the model's chat template. `options` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zmlc_generator_chat(
    generator: Option<&zmlc_generator>,
    messages: *const zmlc_message,
    message_count: usize,
    options: Option<&zmlc_generate_options>,
    out: Option<&mut MaybeUninit<Box<zmlc_stream>>>,
) -> Option<Box<zmlc_error>> {
    guarded(|| {
        // SAFETY: the header's rules.
        let messages: Vec<Message> = unsafe {
            let turn = |it: &zmlc_message| {
                Ok(Message::new(text("role", it.role)?, text("content", it.content)?))
            };
            items("messages", messages, message_count)?.iter().map(turn).collect::<Result<_>>()?
        };
        let generator = &given("generator", generator)?.0;
        hand_over(out, || {
            start(generator, &generator.chat_prompt(&messages, &ChatOptions::default())?, options)
        })
    })
}

/// Runs the model until it has more text, or sets `piece` to NULL at the end. No piece splits a character.
/// It has `size` bytes and then a NUL, and lives until the stream's next use.
#[unsafe(no_mangle)]
pub extern "C" fn zmlc_stream_next(
    stream: Option<&mut zmlc_stream>,
    piece: Option<&mut MaybeUninit<*const c_char>>,
    size: Option<&mut MaybeUninit<usize>>,
) -> Option<Box<zmlc_error>> {
    guarded(|| {
        let (stream, piece, size) =
            (given("stream", stream)?, given("piece", piece)?, given("size", size)?);
        let next = stream.generation.next().transpose()?;
        size.write(next.as_ref().map_or(0, String::len));
        piece.write(next.map_or(std::ptr::null(), |text| {
            stream.piece = text + "\0";
            stream.piece.as_ptr().cast()
        }));
        Ok(())
    })
}

/// The number of new tokens in the pieces so far. It is 0 for a NULL stream.
#[unsafe(no_mangle)]
pub extern "C" fn zmlc_stream_token_count(stream: Option<&zmlc_stream>) -> usize {
    stream.map_or(0, |it| it.generation.ids().len())
}

/// One of those tokens, and the logarithm of its probability. That is NaN unless the options asked for it.
#[unsafe(no_mangle)]
pub extern "C" fn zmlc_stream_token(
    stream: Option<&zmlc_stream>,
    index: usize,
    id: Option<&mut MaybeUninit<u32>>,
    log_prob: Option<&mut MaybeUninit<f32>>,
) -> Option<Box<zmlc_error>> {
    guarded(|| {
        let generation = &given("stream", stream)?.generation;
        let missing = || {
            wrong(format!(
                "there is no token {index}, since the stream has {}",
                generation.ids().len()
            ))
        };
        given("id", id)?.write(*generation.ids().get(index).ok_or_else(missing)?);
        given("log_prob", log_prob)?
            .write(generation.log_probs().get(index).map_or(f32::NAN, |it| it.log_prob));
        Ok(())
    })
}

/// Why it ended: "stop_token", "stop_string", "max_tokens", "context_full" or "failed".
/// It is NULL until then, and for a NULL stream. It is never freed.
#[unsafe(no_mangle)]
pub extern "C" fn zmlc_stream_finish(stream: Option<&zmlc_stream>) -> *const c_char {
    stream
        .and_then(|it| it.generation.finish())
        .map_or(std::ptr::null(), |it| finish_name(it).as_ptr())
}

/// Frees a stream, whether or not it has ended.
#[unsafe(no_mangle)]
pub extern "C" fn zmlc_stream_free(stream: Option<Box<zmlc_stream>>) {
    free(stream);
}

/// Fails if the model is no text embedding model. `dimension` gets the floats in one text's vector.
#[unsafe(no_mangle)]
pub extern "C" fn zmlc_embedder_new(
    model: Option<&zmlc_model>,
    dimension: Option<&mut MaybeUninit<usize>>,
    out: Option<&mut MaybeUninit<Box<zmlc_embedder>>>,
) -> Option<Box<zmlc_error>> {
    guarded(|| {
        hand_over(out, || {
            let embedder = Embedder::new(&given("model", model)?.loaded)?;
            given("dimension", dimension)?.write(embedder.dimension());
            Ok(zmlc_embedder(embedder))
        })
    })
}

/// Writes one vector after another. `float_count` must be `text_count` times the dimension.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zmlc_embedder_embed(
    embedder: Option<&zmlc_embedder>,
    texts: *const *const c_char,
    text_count: usize,
    vectors: *mut f32,
    float_count: usize,
) -> Option<Box<zmlc_error>> {
    guarded(|| {
        let embedder = &given("embedder", embedder)?.0;
        if text_count.checked_mul(embedder.dimension()) != Some(float_count) {
            let each = embedder.dimension();
            return Err(wrong(format!(
                "{text_count} text(s) have {each} floats each, but `float_count` is {float_count}"
            )));
        }
        // SAFETY: the header's rules.
        let (texts, vectors) = unsafe {
            let texts = items("texts", texts, text_count)?.iter().map(|&it| text("texts[i]", it));
            (texts.collect::<Result<Vec<_>>>()?, room("vectors", vectors, float_count)?)
        };
        vectors.write_copy_of_slice(&embedder.embed(texts)?.concat());
        Ok(())
    })
}

/// Frees an embedder.
#[unsafe(no_mangle)]
pub extern "C" fn zmlc_embedder_free(embedder: Option<Box<zmlc_embedder>>) {
    free(embedder);
}
