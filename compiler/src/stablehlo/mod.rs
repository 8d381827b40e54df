//! Importing StableHLO that something else wrote.
//!
//! This MLIR cannot parse the dialect, so XLA does, and its HLO is lifted into the typed graph. What
//! XLA would misread, or explain badly, is recognized by the names that such a module holds.

mod control;
mod indexing;
mod instruction;
mod lift;
mod literal;
mod parameters;
mod proto;

use memchr::memmem;
use zmlc_runtime::{Bytes, Platform, Signature, internal, weights::internal::file};

pub(crate) use self::parameters::{restore_order, with_weights_last};
use crate::{
    Error, Result,
    error::Fault,
    ir::{Foreign, Graph, Node, Op},
};

const BYTECODE: &[u8] = b"ML\xefR";
const SYMBOLIC: &str = "it has symbolic shapes\n  help: export it again with concrete shapes, once for each that you need";

pub(crate) fn is_bytecode(code: &[u8]) -> bool {
    code.starts_with(BYTECODE)
}

fn contains(code: &[u8], needle: impl AsRef<[u8]>) -> bool {
    memmem::find(code, needle.as_ref()).is_some()
}

pub(crate) struct Import {
    /// The module as it will be stored.
    pub code: Bytes,
    /// The same function, with every parameter as an argument; or why it could not be lifted.
    pub graph: Result<Graph, String>,
}

pub(crate) fn import(code: Bytes, platform: &Platform) -> Result<(Import, Signature)> {
    // Bytecode is no text.
    let text = file::text(&code).ok().filter(|text| text.len() != code.len());
    let code = text.map(|text| Bytes::from(text.into_owned())).unwrap_or(code);
    if let Some(reason) = refusal(&code) {
        return Err(Error::Invalid(reason.into()));
    }
    let (graph, parsed) = match lifted(&code, platform) {
        Ok((graph, signature)) => (Ok(graph), signature),
        Err(Fault(cause)) => (Err(cause), None),
    };
    let signature = parsed.map_or_else(|| internal::learn_signature(platform, &code), Ok);
    let signature = signature.map_err(|error| explain(&code, error))?;
    Ok((Import { code, graph }, signature))
}

/// Also gives the signature, unless only a compile can tell whether XLA takes the module.
fn lifted(code: &[u8], platform: &Platform) -> Result<(Graph, Option<Signature>), Fault> {
    let fault = |error: zmlc_runtime::Error| Fault(error.to_string());
    let hlo = internal::parse(platform, code).map_err(fault)?;
    let signature = internal::parsed_signature(platform, &hlo).map_err(fault)?;
    let graph = lift::lift(hlo)?;
    let is_registered = |target: &str| signature.custom_ops().iter().any(|op| op.name == target);
    let is_unknown = |node: &Node| matches!(&node.op, Op::Foreign(op) if matches!(&**op, Foreign::Call { target, .. } if !is_registered(target)));
    let is_settled = !graph.main.any(&is_unknown);
    Ok((graph, is_settled.then_some(signature)))
}

fn refusal(code: &[u8]) -> Option<&'static str> {
    // Bytecode ends each string with a zero byte.
    let holds = |text: &str, string: &str| match is_bytecode(code) {
        true => contains(code, format!("\0{string}\0")),
        false => contains(code, text),
    };
    let is_binary = !is_bytecode(code) && code.contains(&0);
    Some(if code.trim_ascii().is_empty() {
        "it is empty"
    } else if is_binary && contains(code, BYTECODE) && !code.starts_with(b"PK") {
        "it is JAX's own container, from `Exported.serialize()`\n  \
         help: export it again, writing `exported.mlir_module()` or `exported.mlir_module_serialized`"
    } else if is_binary {
        "it is neither MLIR text nor MLIR bytecode"
    } else if code.trim_ascii_start().starts_with(b"HloModule") {
        "it is HLO, not StableHLO\n  help: export it again with `jax.export`"
    } else if holds("jax.global_constant = \"_platform_index\"", "_platform_index") {
        "it is a multi-platform export\n  help: export it again for one platform, with `platforms=[\"cpu\"]`"
    } else if holds("jax.global_constant = \"", "jax.global_constant")
        && holds("@shape_assertion", "shape_assertion")
    {
        SYMBOLIC
    } else if holds("sdy.manual_computation", "manual_computation")
        || holds("@SPMDFullToShardShape", "SPMDFullToShardShape")
    {
        "it is partitioned over several devices by hand\n  help: export it again for one device"
    } else {
        return None;
    })
}

fn explain(code: &[u8], error: zmlc_runtime::Error) -> Error {
    let zmlc_runtime::Error::Xla { message, .. } = &error else { return error.into() };
    // The plugin blames versions for every syntax error, which misleads when the input is text.
    let lines: Vec<&str> =
        message.lines().filter(|line| !line.contains("Failed to parse using StableHLO")).collect();
    let message = lines.join("\n").replace("-:0:0: ", "");
    Error::Invalid(if !is_bytecode(code) && (contains(code, "tensor<?") || contains(code, "x?x")) {
        format!("{SYMBOLIC}\n  XLA said: {}", message.lines().next().unwrap_or_default())
    } else if message.contains("No FFI handler registered") && message.contains("lapack_") {
        format!(
            "{message}\n  help: LAPACK calls exist only inside jaxlib; export the model without that factorization"
        )
    } else if is_bytecode(code) && message.contains("'vhlo.") {
        format!(
            "its bytecode is newer than the plugin's StableHLO\n  help: export it again as text, with `exported.mlir_module()`\n  XLA said: {message}"
        )
    } else {
        format!("XLA rejected the StableHLO module: {message}")
    })
}
