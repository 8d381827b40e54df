//! Custom ops: Rust code that a compiled program calls. Start at [`CustomOp`].

pub(crate) mod bound;
mod comparison;
mod print;
pub(crate) mod taps;

use std::sync::Arc;

pub use comparison::{TapReport, TapRow, TapTable, Tolerance};
pub use print::Print;
use serde::{Deserialize, Serialize};
pub use taps::Taps;
use zmlc_ffi::internal::{
    Bindings, KERNEL_TARGET, TARGET, kernel_handler, named_handler, shared_handler,
};
pub use zmlc_ffi::{
    AnyIn, AnyOut, CustomOp, DeviceSlice, Gpu, GpuCall, In, InOut, Inputs, OpError, Out, Outputs,
};

use crate::{
    DType, Error, Platform, PlatformKind, Result, Signature,
    kernels::Kernels,
    pjrt::{self, Client},
    plugins::Plugin,
};

/// A custom op that a program calls.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RequiredOp {
    /// Its [`CustomOp::NAME`].
    pub name: String,
    /// Its [`CustomOp::VERSION`]; `None` if imported StableHLO names it as a target of its own.
    pub version: Option<u32>,
    /// The platforms for which it had a body when it was traced; empty if that is unknown.
    #[serde(default)]
    pub platforms: Vec<String>,
    /// The dtypes of its inputs and of its outputs, in each of the ways that it is called; empty if that is unknown.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dtypes: Vec<[Vec<DType>; 2]>,
    /// Whether the program has plain ops to take in its place, wherever it is not bound.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_optional: bool,
}

impl RequiredOp {
    /// What a program that was traced with `O` requires.
    pub fn of<O: CustomOp>() -> RequiredOp {
        let platforms = ["cpu"]
            .into_iter()
            .chain(O::GPUS.iter().map(|gpu| gpu.name()))
            .map(String::from)
            .collect();
        RequiredOp {
            name: O::NAME.into(),
            version: Some(O::VERSION),
            platforms,
            dtypes: Vec::new(),
            is_optional: false,
        }
    }

    pub(crate) fn check_bound(&self, bindings: &Bindings) -> Result<()> {
        if self.is_optional
            && !bindings.versions().any(|it| (it.0, Some(it.1)) == (&self.name, self.version))
        {
            return Ok(());
        }
        bindings.check(&self.name, self.version, &self.dtypes).map_err(|problem| {
            let help = "give it to `bind_op`, in a program that has its code";
            Error::UnboundOp {
                name: self.name.clone(),
                problem: format!("{problem}\n  help: {help}"),
            }
        })
    }
}

/// Refuses, by name, an op that the program calls and that is missing or does not fit.
#[inline]
pub(crate) fn check_bound(signature: &Signature, bindings: &Bindings) -> Result<()> {
    signature.custom_ops().iter().try_for_each(|op| op.check_bound(bindings))
}

impl Platform {
    /// Lets imported StableHLO call `O` as the target `O::NAME`, with `api_version = 4`. Traced ops need no such step.
    ///
    /// Call it before compiling or loading such a program. It lasts for the process; state is still
    /// bound to each executable, with [`Executable::bind_op`](crate::Executable::bind_op).
    pub fn register_target<O: CustomOp>(&self) -> Result<()> {
        // The shared target comes first: executables get a context only if it is there.
        register_shared(self.plugin(), self.kind())?;
        pjrt::register(self.plugin(), self.kind(), O::NAME, named_handler::<O>(gpu_of(self.kind())))
    }
}

fn gpu_of(kind: PlatformKind) -> Option<Gpu> {
    match kind {
        PlatformKind::Cuda => Some(Gpu::Cuda),
        PlatformKind::Rocm => Some(Gpu::Rocm),
        _ => None,
    }
}

pub(crate) fn register_shared(plugin: &'static Plugin, kind: PlatformKind) -> Result<()> {
    pjrt::register(plugin, kind, TARGET, shared_handler(gpu_of(kind)))?;
    match kind {
        PlatformKind::Cpu => pjrt::register(plugin, kind, KERNEL_TARGET, kernel_handler()),
        _ => Ok(()),
    }
}

/// What every executable starts with.
pub(crate) fn built_in(client: &Client) -> Bindings {
    let mut bindings = Bindings::default();
    bindings.insert(Print::default());
    bindings.insert(bound::IsBound::among(&bindings));
    bindings.kernels =
        client.kernels.as_ref().map(|cpu| Arc::new(Kernels::new(cpu, client.workspaces())) as _);
    bindings
}

/// Refuses, by name, an op that XLA could not compile or load here.
pub(crate) fn check_supported(client: &Client, signature: &Signature) -> Result<()> {
    register_for_compiling(client.plugin, client.kind, signature)
}

/// Gives `plugin` the handlers that XLA needs to compile a program for `kind`, without a client.
/// An op that has no body for `kind` is refused by name.
pub(crate) fn register_for_compiling(
    plugin: &'static Plugin,
    kind: PlatformKind,
    signature: &Signature,
) -> Result<()> {
    let calls_back = kind == PlatformKind::Cpu || gpu_of(kind).is_some();
    for op in
        signature.custom_ops().iter().filter(|it| !it.is_optional || kind == PlatformKind::Cpu)
    {
        let refuse = |problem: String| Err(Error::UnboundOp { name: op.name.clone(), problem });
        let listed = op.platforms.is_empty() || op.platforms.iter().any(|name| name == kind.name());
        if !calls_back || !listed {
            return refuse(format!("has no body for {kind}"));
        } else if op.version.is_some() {
            register_shared(plugin, kind)?;
        } else if !pjrt::is_registered(plugin, &op.name) {
            return refuse(
                "is not registered\n  help: call `Platform::register_target` with it first".into(),
            );
        }
    }
    Ok(())
}
