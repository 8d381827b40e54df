//! Generating and embedding text.

use std::{ffi::c_char, mem::MaybeUninit};

use zmlc_bindings::finish_name;
use zmlc_text::{ChatOptions, Embedder, GenerateOptions, Generation, Generator, Message};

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

/// One text in the making, with a cache of its own.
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
