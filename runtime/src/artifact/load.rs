//! Turning an artifact's entries into executables.

use crate::{
    Device, Error, Executable, Mismatch, Params, Platform, PlatformKind, Result, Shape, Weights,
    call::varying::Seeds,
    compile::compile_announcing,
    custom::{self, CustomOp},
    pjrt::RawExecutable,
    platform::machine::Machine,
};
use std::{
    collections::HashMap,
    sync::{Arc, Mutex, Once, OnceLock, PoisonError},
};

use zmlc_ffi::internal::Bindings;
use zmlc_shape::Escaped;

use super::{
    Artifact, Bucket, Form,
    forms::{PTX_FORM, architecture, forms_for, passes_trial},
    manifest::BucketRecord,
    uploads::{Store, Uploads},
};

/// How [`Artifact::load_with`] loads.
#[derive(Debug, Clone, Default)]
pub struct LoadOptions {
    strict: bool,
    device: Option<Device>,
    ops: Bindings,
    weights: Option<Weights>,
    imitated: Option<(PlatformKind, &'static str)>,
    portable: bool,
    binds_later: bool,
    seed: Option<u64>,
}

impl LoadOptions {
    /// Makes the model's random operators repeatable: with one seed, its first call always gets the same numbers, and so do its second and the rest.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = Some(seed);
        self
    }

    /// Refuses an entry that has no native code for this machine, instead of compiling it, and
    /// one whose custom ops are not all [bound here](Self::bind_op).
    pub fn strict(mut self, strict: bool) -> Self {
        self.strict = strict;
        self
    }

    /// Binds a custom op to every entry, which all share its state.
    pub fn bind_op(mut self, op: impl CustomOp) -> Self {
        self.ops.insert(op);
        self
    }

    /// Likewise with several, which need no types of their own.
    #[doc(hidden)]
    pub fn bind_ops(mut self, ops: &Bindings) -> Self {
        self.ops.merge(ops);
        self
    }

    /// Binds every entry to these weights, by their full names, instead of any that the artifact stores.
    pub fn weights(mut self, weights: &Weights) -> Self {
        self.weights = Some(weights.root());
        self
    }

    /// Lets an entry load without its weights or its custom ops, for [`Executable::bind`] and
    /// [`Executable::bind_op`] to supply.
    pub fn bind_later(mut self) -> Self {
        self.binds_later = true;
        self
    }

    /// Runs on this device of the platform, instead of its first.
    pub fn device(mut self, device: &Device) -> Self {
        self.device = Some(device.clone());
        self
    }
}

/// Has it compile each program's portable form, whatever else there is, as a reference for the other forms.
pub fn only_portable(options: LoadOptions) -> LoadOptions {
    LoadOptions { portable: true, ..options }
}

/// Has it compile the forms that another platform's devices of this architecture would, so that the CPU can check them.
pub fn imitating(kind: PlatformKind, architecture: &'static str) -> LoadOptions {
    LoadOptions { imitated: Some((kind, architecture)), ..LoadOptions::default() }
}

/// The kind of its platform, or the one that it is [`imitating`].
pub fn runs_as(model: &LoadedArtifact) -> PlatformKind {
    model.0.options.imitated.map_or(model.0.platform.kind(), |(kind, _)| kind)
}

/// Whether its device passes the artifact's trials of the CUDA kernels. They run once.
pub fn trusts_kernels(model: &LoadedArtifact) -> bool {
    let ready = |trial| model.best_form(trial)?.bind_ops(&model.0.options.ops)?.on(&model.device());
    let mut trials = model.0.artifact.manifest().trials.iter();
    *model.0.trusts_kernels.get_or_init(|| trials.all(|trial| passes_trial(ready(trial))))
}

/// An artifact on a platform. Each entry loads when first asked for, and all share one upload of
/// the weights. Clones share everything.
#[derive(Debug, Clone)]
pub struct LoadedArtifact(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    artifact: Artifact,
    platform: Platform,
    options: LoadOptions,
    weights: Uploads,
    /// By entry and bucket, each under its own lock so that one compile holds up no other entry.
    executables: HashMap<(usize, usize), Mutex<Option<Executable>>>,
    warning: Once,
    /// Whether the device has passed the trials of the CUDA kernels.
    trusts_kernels: OnceLock<bool>,
    seeds: Arc<Seeds>,
}

impl Artifact {
    /// Prepares to run on `platform`, compiling any entry that has no native code for it.
    pub fn load(&self, platform: &Platform) -> LoadedArtifact {
        self.load_with(platform, LoadOptions::default())
    }

    /// Like [`load`](Self::load), with options.
    pub fn load_with(&self, platform: &Platform, options: LoadOptions) -> LoadedArtifact {
        let buckets = self.entries().flat_map(|entry| entry.buckets());
        LoadedArtifact(Arc::new(Shared {
            artifact: self.clone(),
            platform: platform.clone(),
            seeds: Arc::new(Seeds::new(options.seed)),
            options,
            weights: Uploads::default(),
            executables: buckets
                .map(|bucket| ((bucket.entry.index, bucket.index), Mutex::default()))
                .collect(),
            warning: Once::new(),
            trusts_kernels: OnceLock::new(),
        }))
    }
}

impl LoadedArtifact {
    /// The file that it loads from.
    pub fn artifact(&self) -> &Artifact {
        &self.0.artifact
    }

    /// The platform that it runs on.
    pub fn platform(&self) -> &Platform {
        &self.0.platform
    }

    /// The weights of the entries that have been loaded so far.
    ///
    /// A weight that they hold only in a derived form is uploaded now, and is on the device for as
    /// long as the result is. If the memory limit forbids that, it is left out with a warning.
    pub fn params(&self) -> Params {
        self.0.weights.params(self.store(), &self.device())
    }

    /// The one that it runs on, or the first of those.
    pub fn device(&self) -> Device {
        self.0.options.device.clone().unwrap_or_else(|| self.0.platform.default_device())
    }

    fn store(&self) -> Store<'_> {
        self.0.options.weights.as_ref().map_or(Store::Artifact(&self.0.artifact), Store::Given)
    }

    /// The program of an entry that has one bucket, bound to its weights.
    pub fn entry(&self, name: &str) -> Result<Executable> {
        let entry = self.0.artifact.entry(name)?;
        match entry.buckets().collect::<Vec<_>>()[..] {
            [only] => self.bucket(only),
            [.., last] if entry.has_one_ladder() => self.bucket(last),
            _ => {
                let choices: Vec<String> =
                    entry.buckets().map(|bucket| bucket.signature().describe_inputs()).collect();
                let problem = format!(
                    "entry `{}` has several buckets: pick one with `entry_for`, or let each call pick with `entry_point`",
                    Escaped(name)
                );
                Err(Error::Arguments { problem, expected: choices.join(" or ") })
            }
        }
    }

    /// Like [`entry`](Self::entry), for the bucket whose inputs have these shapes.
    pub fn entry_for(&self, name: &str, inputs: &[Shape]) -> Result<Executable> {
        self.bucket(self.0.artifact.entry(name)?.bucket_for(inputs)?)
    }

    /// Refuses a bucket that lacks its weights or a custom op. Where the caller gets an executable, and
    /// so `can_bind` an op itself, a missing one passes unless the options are strict or bind a wrong one.
    pub(super) fn check_bindings(&self, bucket: Bucket<'_>, can_bind: bool) -> Result<()> {
        let Shared { artifact, platform, options, .. } = &*self.0;
        let signature = bucket.signature();
        custom::check_supported(&platform.client, signature)?;
        if options.binds_later && can_bind {
            return Ok(());
        }
        if let Some(weight) = signature.weights().next().filter(|_| !self.has_weights()) {
            let (origin, name) = (artifact.0.container.origin.clone(), weight.name.clone());
            return Err(Error::NoWeights { origin, name });
        }
        let mut bindings = custom::built_in(&platform.client);
        bindings.merge(&options.ops);
        let is_final = !can_bind || options.strict;
        let is_stray = |name: &str| {
            let mut buckets = artifact.entries().flat_map(|entry| entry.buckets());
            !name.starts_with("zmlc.")
                && buckets.all(|it| it.signature().custom_ops().iter().all(|op| op.name != name))
        };
        for op in signature.custom_ops() {
            if is_final || options.ops.names().any(|name| name == op.name || is_stray(name)) {
                op.check_bound(&bindings)?;
            }
        }
        Ok(())
    }

    fn has_weights(&self) -> bool {
        self.0.artifact.weights().len() != 0 || self.0.options.weights.is_some()
    }

    /// The program of one of its own buckets.
    #[doc(hidden)]
    pub fn bucket(&self, bucket: Bucket<'_>) -> Result<Executable> {
        // A forked child must not wait for the slot's lock.
        crate::pjrt::check_not_forked(self.0.platform.plugin())?;
        let slot = &self.0.executables[&(bucket.entry.index, bucket.index)];
        let mut slot = slot.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(executable) = &*slot {
            return Ok(executable.clone());
        }
        self.check_bindings(bucket, true)?;
        let (record, mut early) = (bucket.record(), None);
        // An accelerator takes seconds for each of these. With a plan, which weights it needs shows only once its form is chosen.
        let is_planned = self.form_names()?.iter().any(|&name| record.plans.contains_key(name));
        let executable = std::thread::scope(|scope| {
            if runs_as(self) != PlatformKind::Cpu
                && self.has_weights()
                && !is_planned
                && record.signature.device_count() == 1
            {
                // Binding meets any fault again, and reports it.
                scope.spawn(|| {
                    early = self
                        .0
                        .weights
                        .prefetch(self.store(), &record.signature, &self.device())
                        .ok()
                });
            }
            self.best_form(record)
        });
        let mut executable = executable?.bind_ops(&self.0.options.ops)?;
        executable.seeds = self.0.seeds.clone();
        if let Some(device) = &self.0.options.device {
            executable = executable.on(device)?;
        }
        if self.has_weights() {
            executable = self.0.weights.bind(self.store(), &executable)?;
        }
        Ok(slot.insert(executable).clone())
    }

    /// The names of the lowered forms that it would run, best first.
    fn form_names(&self) -> Result<Vec<&'static str>> {
        let own = architecture(&self.0.platform)?;
        let (kind, architecture) =
            self.0.options.imitated.unwrap_or((self.0.platform.kind(), &own));
        Ok(forms_for(kind, architecture))
    }

    fn best_form(&self, record: &BucketRecord) -> Result<Executable> {
        let Shared { artifact, platform, options, warning, .. } = &*self.0;
        let (origin, mut names) = (&artifact.0.container.origin, self.form_names()?);
        platform.client.mesh_ids(record.signature.device_count())?;
        if options.portable {
            return compile_announcing(platform, &record.source(artifact, None)?, None, || ());
        }
        let host = Machine { platform: runs_as(self).name().into(), ..platform.machine()? };
        let mut native = record.best_native(artifact, &host);
        if names[0] == PTX_FORM && record.lowered_as(PTX_FORM).is_some() && !trusts_kernels(self) {
            names.remove(0);
            let (needs, has) = (
                "compiling without zmlc's CUDA kernels".into(),
                "a card on which they failed".into(),
            );
            native = Err(Mismatch { needs, has });
        }
        let mismatch = match native {
            Ok(native) => {
                let plan = record.read_plan(
                    artifact,
                    record.origin_of(native).unwrap_or_default(),
                    native.kernels,
                )?;
                let (code, devices) =
                    (artifact.section(native.section)?, record.signature.device_count());
                match RawExecutable::deserialize(
                    &platform.client,
                    code,
                    devices,
                    Some(&record.options),
                ) {
                    Ok(raw) => {
                        let mut executable =
                            Executable::new(raw, record.signature.clone(), native.kernels, plan)?;
                        executable.form = Some(Form::Native);
                        return Ok(executable);
                    }
                    Err(refusal @ Error::Xla { .. }) => Mismatch {
                        needs: format!("a plugin that takes its code for {}", native.target),
                        has: refusal.to_string(),
                    },
                    Err(other) => return Err(other),
                }
            }
            Err(mismatch) => mismatch,
        };
        if options.strict {
            let help = "drop --strict (strict mode) to compile it here";
            return Err(Error::Incompatible {
                origin: origin.clone(),
                mismatch: Box::new(mismatch),
                help,
            });
        }
        let (form, source) = record.best_source(artifact, platform, &names)?;
        let warn = || {
            tracing::warn!(
                "{origin} has no executable for this machine, so its {form} form is being compiled\n{mismatch}"
            )
        };
        let mut executable =
            compile_announcing(platform, &source, None, || warning.call_once(warn))?;
        executable.form = Some(form);
        Ok(executable)
    }
}
