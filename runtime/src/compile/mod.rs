//! Compiling StableHLO through the cache.

pub(crate) mod cache;
pub(crate) mod compiled;
pub(crate) mod cross;
pub(crate) mod hlo;
pub(crate) mod options;
pub(crate) mod parse;
mod serialized;
pub(crate) mod source;

use xxhash_rust::xxh3::xxh3_128;

use self::{cache::Key, compiled::Compiled, source::Source};
use crate::{
    CompileOptions, Error, Executable, Platform, Result, Signature, Target, custom,
    pjrt::RawExecutable, platform::select,
};

/// Compiles for this machine.
pub fn compile(platform: &Platform, source: &Source) -> Result<Executable> {
    compile_announcing(platform, source, None, || {})
}

/// Calls `announce` before XLA starts, if the cache does not have the program.
pub(crate) fn compile_announcing(
    platform: &Platform,
    source: &Source,
    level: Option<u8>,
    announce: impl FnOnce(),
) -> Result<Executable> {
    custom::check_supported(&platform.client, &source.signature)?;
    let (raw, compiled) = cached(
        platform,
        [&source.code, &source.essence],
        &source.options,
        level,
        source.signature.device_count(),
        announce,
    )?;
    let mut executable =
        Executable::new(raw, source.signature.clone(), source.version(), source.plan.clone())?;
    executable.compiled = compiled;
    Ok(executable)
}

/// Compiles for one of the CPU's targets.
pub fn compile_native(platform: &Platform, source: &Source, target: &Target) -> Result<Compiled> {
    let host = platform.machine()?;
    platform.client.mesh_ids(source.signature.device_count())?;
    let needs = target.machine(&host.plugin, source.signature.device_count());
    // XLA can leave out features that this processor has, but cannot add any.
    needs.check(&host).map_err(|mismatch| {
        Error::Unsupported(format!("this machine cannot compile for {target}\n{mismatch}"))
    })?;
    let executable = compile_announcing(platform, source, target.level(), || {})?;
    let (raw, memory) = (&executable.program.raw, executable.memory_needs()?);
    let (contents, debug_options) = hlo::contents(&raw.program, false)?;
    Ok(Compiled { code: raw.serialize()?, needs, memory, contents, debug_options })
}

/// Compiles a module to find what its `main` takes and returns.
pub fn learn_signature(platform: &Platform, code: &[u8]) -> Result<Signature> {
    // With the default target's options, building an artifact next finds this in the cache.
    let (raw, _) = cached(
        platform,
        [code; 2],
        &CompileOptions::default(),
        Target::default().level(),
        1,
        || {},
    )?;
    hlo::signature(&raw)
}

impl Platform {
    /// Compiles a StableHLO module, as text or bytecode. Its inputs are `arg0`, ... and its outputs `result0`, ...
    ///
    /// ```
    /// let module = "func.func @main(%x: tensor<f32>) -> tensor<f32> {
    ///     %y = stablehlo.add %x, %x : tensor<f32>
    ///     return %y : tensor<f32>
    /// }";
    /// let double = zmlc_runtime::Platform::cpu()?.compile_stablehlo(module, &Default::default())?;
    /// assert_eq!(double.call(21f32)?.item::<f32>()?, 42.0);
    /// # Ok::<(), zmlc_runtime::Error>(())
    /// ```
    pub fn compile_stablehlo(
        &self,
        code: impl AsRef<[u8]>,
        options: &CompileOptions,
    ) -> Result<Executable> {
        let (raw, compiled) = cached(self, [code.as_ref(); 2], options, None, 1, || {})?;
        let signature = hlo::signature(&raw)?;
        let mut executable = Executable::new(raw, signature, 0, None)?;
        executable.compiled = compiled;
        Ok(executable)
    }
}

/// Also tells whether XLA had to compile.
fn cached(
    platform: &Platform,
    [code, essence]: [&[u8]; 2],
    options: &CompileOptions,
    level: Option<u8>,
    devices: usize,
    announce: impl FnOnce(),
) -> Result<(RawExecutable, bool)> {
    let (given, ids) = (options, platform.client.mesh_ids(devices)?);
    let options = given.encode(platform.plugin(), platform.kind(), level, &ids);
    let entry = platform.cache.as_ref().map(|cache| {
        Ok::<_, Error>(cache.entry(&Key(&[
            ("machine", format!("{:?}", platform.machine()?)),
            // XLA splits loops for the number of threads that it expects.
            ("threads", platform.threads().to_string()),
            ("XLA_FLAGS", select::variable("XLA_FLAGS").unwrap_or_default()),
            ("options", format!("{:032x}", xxh3_128(&options))),
            ("program", format!("{:032x}", xxh3_128(essence))),
        ])))
    });
    let entry = entry.transpose()?;
    if let Some(bytes) = entry.as_ref().and_then(|entry| entry.read()) {
        match RawExecutable::deserialize(&platform.client, bytes, devices, Some(given)) {
            Ok(raw) => return Ok((raw, false)),
            Err(error) => tracing::debug!("ignoring a cached executable: {error}"),
        }
    }
    announce();
    let raw = RawExecutable::compile(&platform.client, code, &options)?;
    if let Some(Err(error)) = entry.map(|entry| entry.write(raw.serialize()?.into())) {
        tracing::debug!("cannot cache the executable: {error}");
    }
    Ok((raw, true))
}
