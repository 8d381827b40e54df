//! Platforms, loading, and calls.

use std::{collections::HashMap, ffi::c_char, mem::MaybeUninit};

use zmlc_runtime::internal::{Caller, Input, SharedBuffer};
use zmlc_runtime::{
    LoadOptions, LoadedArtifact, Platform, PlatformOptions, internal::ffi::Bindings,
};

use crate::{
    arrays::{zmlc_array, zmlc_buffer},
    artifact::zmlc_artifact,
    error::{Result, free, guarded, wrong, zmlc_error},
    pointers::{given, hand_over, items, optional, room, text},
};

/// A plugin's devices and threads. Models should share one.
pub struct zmlc_platform(Platform);

/// How to load a model.
#[derive(Default)]
pub struct zmlc_load_options {
    strict: bool,
    device: usize,
    seed: Option<u64>,
    pub(crate) ops: Bindings,
}

/// An artifact on a platform. Each program loads when it is first needed, and all share the weights.
pub struct zmlc_model {
    pub(crate) loaded: LoadedArtifact,
    callers: HashMap<String, Caller>,
}

/// One input of a call. It has either an array or a buffer, and the other is NULL.
#[repr(C)]
pub struct zmlc_argument<'a> {
    /// The input's name, or NULL for the input at this argument's own position.
    pub name: *const c_char,
    /// The CPU reads it where it lies if it is aligned to 64 bytes.
    pub array: Option<&'a zmlc_array>,
    /// A donated input gets a copy of it, unless it was given to zmlc_buffer_donate.
    pub buffer: Option<&'a zmlc_buffer>,
}

/// `kind` is "cpu", "cuda", "rocm" or "tpu", or NULL for the best there is. With 0 `threads`, the CPU takes all its cores.
/// No other thread may call setenv meanwhile.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zmlc_platform_new(
    kind: *const c_char,
    threads: usize,
    out: Option<&mut MaybeUninit<Box<zmlc_platform>>>,
) -> Option<Box<zmlc_error>> {
    guarded(|| {
        // SAFETY: the header's rules.
        let kind = unsafe { optional("kind", kind) }?.map(str::parse).transpose().map_err(wrong)?;
        let options = kind.into_iter().fold(PlatformOptions::default(), PlatformOptions::kind);
        let options = if threads == 0 { options } else { options.threads(threads) };
        hand_over(out, || Ok(zmlc_platform(Platform::new(&options)?)))
    })
}

/// Frees a platform.
#[unsafe(no_mangle)]
pub extern "C" fn zmlc_platform_free(platform: Option<Box<zmlc_platform>>) {
    free(platform);
}

/// The defaults.
#[unsafe(no_mangle)]
pub extern "C" fn zmlc_load_options_new(
    out: Option<&mut MaybeUninit<Box<zmlc_load_options>>>,
) -> Option<Box<zmlc_error>> {
    guarded(|| hand_over(out, || Ok(zmlc_load_options::default())))
}

/// Refuses a program that has no native code for this machine, instead of compiling it.
#[unsafe(no_mangle)]
pub extern "C" fn zmlc_load_options_set_strict(
    options: Option<&mut zmlc_load_options>,
    strict: bool,
) -> Option<Box<zmlc_error>> {
    guarded(|| given("options", options).map(|it| it.strict = strict))
}

/// Runs on this device of the platform, instead of device 0.
#[unsafe(no_mangle)]
pub extern "C" fn zmlc_load_options_set_device(
    options: Option<&mut zmlc_load_options>,
    device: usize,
) -> Option<Box<zmlc_error>> {
    guarded(|| given("options", options).map(|it| it.device = device))
}

/// Makes the model's random operators repeatable.
#[unsafe(no_mangle)]
pub extern "C" fn zmlc_load_options_set_seed(
    options: Option<&mut zmlc_load_options>,
    seed: u64,
) -> Option<Box<zmlc_error>> {
    guarded(|| given("options", options).map(|it| it.seed = Some(seed)))
}

/// Frees them.
#[unsafe(no_mangle)]
pub extern "C" fn zmlc_load_options_free(options: Option<Box<zmlc_load_options>>) {
    free(options);
}

/// `options` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn zmlc_model_load(
    artifact: Option<&zmlc_artifact>,
    platform: Option<&zmlc_platform>,
    options: Option<&zmlc_load_options>,
    out: Option<&mut MaybeUninit<Box<zmlc_model>>>,
) -> Option<Box<zmlc_error>> {
    guarded(|| {
        let (artifact, platform) =
            (&given("artifact", artifact)?.artifact, &given("platform", platform)?.0);
        let defaults = zmlc_load_options::default();
        let zmlc_load_options { strict, device, seed, ops } = options.unwrap_or(&defaults);
        let options = LoadOptions::default().strict(*strict).bind_ops(ops);
        let options = seed.iter().copied().fold(options, LoadOptions::seed);
        let loaded = zmlc_bindings::load(artifact, platform, *device, options)?;
        let callers =
            artifact.entries().map(|it| Ok((it.name().into(), Caller::new(&loaded, it.name())?)));
        let callers = callers.collect::<Result<_>>()?;
        hand_over(out, || Ok(zmlc_model { loaded, callers }))
    })
}

impl zmlc_model {
    fn caller(&self, entry: &str) -> Result<&Caller> {
        // The artifact says which entries there are.
        let found = || Ok(&self.callers[self.loaded.artifact().entry(entry)?.name()]);
        self.callers.get(entry).map_or_else(found, Ok)
    }
}

/// Loads all of an entry's programs now, so that no call has to.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zmlc_model_preload(
    model: Option<&zmlc_model>,
    entry: *const c_char,
) -> Option<Box<zmlc_error>> {
    guarded(|| {
        // SAFETY: the header's rules.
        let entry = unsafe { text("entry", entry) }?;
        Ok(given("model", model)?.caller(entry)?.entry.preload()?)
    })
}

/// Runs the program that has the arguments' shapes, padding or splitting them if the artifact allows that, and waits for it.
/// `results` gets a new buffer for each output in the signature's order, and `result_count` must be their number.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zmlc_model_call(
    model: Option<&zmlc_model>,
    entry: *const c_char,
    arguments: *const zmlc_argument<'_>,
    argument_count: usize,
    results: *mut Box<zmlc_buffer>,
    result_count: usize,
) -> Option<Box<zmlc_error>> {
    guarded(|| {
        // SAFETY: the header's rules.
        let (entry, arguments, results) = unsafe {
            (
                text("entry", entry)?,
                items("arguments", arguments, argument_count)?,
                room("results", results, result_count)?,
            )
        };
        let caller = given("model", model)?.caller(entry)?;
        let miscount = |count| {
            wrong(format!("`{entry}` has {count} output(s), but `result_count` is {result_count}"))
        };
        if caller.signatures.iter().all(|it| it.outputs().len() != result_count) {
            return Err(miscount(caller.signatures[0].outputs().len()));
        }
        let inputs = arguments.iter().enumerate().map(|(at, argument)| {
            // SAFETY: as above.
            unsafe { argument.read() }
                .map_err(|cause| wrong(format!("argument {at}: {}", cause.text())))
        });
        let (_, buffers) = caller.call(inputs.collect::<Result<_>>()?)?;
        if buffers.len() != result_count {
            return Err(miscount(buffers.len()));
        }
        for (result, buffer) in results.iter_mut().zip(buffers) {
            result.write(Box::new(SharedBuffer::from(buffer).into()));
        }
        Ok(())
    })
}

impl zmlc_argument<'_> {
    /// # Safety
    /// Its pointers keep the header's rules.
    unsafe fn read(&self) -> Result<(Option<&str>, Input<'_>)> {
        let input = match (self.array, self.buffer) {
            (Some(array), None) => {
                // SAFETY: the caller's promise.
                unsafe { array.read() }.map(|(shape, bytes)| Input::Host(shape, bytes))?
            }
            (None, Some(buffer)) if buffer.may_be_taken => Input::Donation(&buffer.shared),
            (None, Some(buffer)) => Input::Device(&buffer.shared),
            _ => return Err(wrong("one of `array` and `buffer` must be NULL, and the other not")),
        };
        // SAFETY: as above.
        Ok((unsafe { optional("name", self.name) }?, input))
    }
}

/// Frees a model.
#[unsafe(no_mangle)]
pub extern "C" fn zmlc_model_free(model: Option<Box<zmlc_model>>) {
    free(model);
}
