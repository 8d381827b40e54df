//! Reads a signature, and what ops there are, out of XLA's description of a program.

use std::collections::BTreeSet;

use prost::Message;
use zmlc_ffi::internal::{TARGET, dtype_from_xla};

use super::compiled::Contents;
use crate::{
    Error, Output, Parameter, Platform, PlatformKind, Result, Role, Shape, Signature,
    custom::RequiredOp,
    pjrt::{Client, RawExecutable, RawProgram},
};

#[derive(Message)]
struct ModuleWithConfig {
    #[prost(message, required, tag = "1")]
    module: Module,
    #[prost(message, required, tag = "2")]
    config: Config,
}

#[derive(Message)]
struct Parsed {
    #[prost(message, required, tag = "1")]
    module: Module,
}

#[derive(Message)]
struct Config {
    #[prost(bytes, tag = "14")]
    debug_options: Vec<u8>,
}

#[derive(Message)]
struct Module {
    #[prost(message, repeated, tag = "3")]
    computations: Vec<Computation>,
    #[prost(message, required, tag = "4")]
    shape: ProgramShape,
    #[prost(message, required, tag = "8")]
    aliases: Aliases,
    #[prost(message, required, tag = "18")]
    donors: Donors,
}

#[derive(Message)]
struct Computation {
    #[prost(message, repeated, tag = "2")]
    instructions: Vec<Instruction>,
    #[prost(int64, tag = "5")]
    id: i64,
}

#[derive(Message)]
struct Instruction {
    #[prost(string, tag = "2")]
    opcode: String,
    #[prost(string, tag = "11")]
    fusion_kind: String,
    #[prost(string, tag = "28")]
    custom_call_target: String,
    #[prost(int64, repeated, tag = "38")]
    called: Vec<i64>,
}

#[derive(Message)]
struct ProgramShape {
    #[prost(message, repeated, tag = "1")]
    parameters: Vec<ShapeProto>,
    #[prost(message, required, tag = "2")]
    result: ShapeProto,
}

#[derive(Message)]
struct ShapeProto {
    #[prost(uint32, tag = "2")]
    element_type: u32,
    #[prost(int64, repeated, tag = "3")]
    dims: Vec<i64>,
    #[prost(message, repeated, tag = "4")]
    tuple: Vec<ShapeProto>,
    #[prost(message, optional, tag = "5")]
    layout: Option<LayoutProto>,
    #[prost(bool, repeated, tag = "6")]
    dynamic: Vec<bool>,
}

#[derive(Message)]
struct LayoutProto {
    #[prost(int64, repeated, tag = "1")]
    minor_to_major: Vec<i64>,
}

#[derive(Message)]
struct Aliases {
    #[prost(message, repeated, tag = "1")]
    entries: Vec<Alias>,
}

#[derive(Message)]
struct Alias {
    #[prost(uint64, tag = "2")]
    parameter: u64,
}

#[derive(Message)]
struct Donors {
    #[prost(message, repeated, tag = "1")]
    entries: Vec<Donor>,
}

#[derive(Message)]
struct Donor {
    #[prost(uint64, tag = "1")]
    parameter: u64,
}

const TUPLE: u32 = 13;
const TOKEN: u32 = 17;

fn read(program: &RawProgram) -> Result<ModuleWithConfig> {
    decode(&program.optimized_program()?)
}

fn decode<T: Message + Default>(bytes: &[u8]) -> Result<T> {
    T::decode(bytes).map_err(|error| {
        Error::Unsupported(format!("cannot read the plugin's description of the program: {error}"))
    })
}

/// Also gives the `DebugOptions` message that it was compiled with.
pub(crate) fn contents(program: &RawProgram, is_gpu: bool) -> Result<(Contents, Vec<u8>)> {
    const COLLECTIVES: [&str; 5] =
        ["all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter"];
    let (ModuleWithConfig { module, config }, mut contents) = (read(program)?, Contents::default());
    contents.untimed_products = is_gpu.then(|| triton_products(&module.computations));
    for op in module.computations.into_iter().flat_map(|it| it.instructions) {
        let opcode = op.opcode.trim_end_matches("-start");
        if COLLECTIVES.contains(&opcode) {
            *contents.collectives.entry(opcode.to_owned()).or_default() += 1;
        } else if opcode == "custom-call" {
            *contents.custom_calls.entry(op.custom_call_target).or_default() += 1;
        }
    }
    Ok((contents, config.debug_options))
}

/// Triton's kernels are the fusions of a custom kind.
fn triton_products(computations: &[Computation]) -> usize {
    let ops = computations.iter().flat_map(|it| &it.instructions);
    let fused: BTreeSet<i64> =
        ops.filter(|op| op.fusion_kind == "kCustom").flat_map(|op| op.called.clone()).collect();
    let inner = computations.iter().filter(|it| fused.contains(&it.id));
    inner.flat_map(|it| &it.instructions).filter(|op| op.opcode.ends_with("dot")).count()
}

/// Names the parameters `arg0`, ... and the outputs `result0`, ...
pub(crate) fn signature(compiled: &RawExecutable) -> Result<Signature> {
    let mut module = read(&compiled.program)?.module;
    // A TPU chooses layouts of its own, and its transfers convert to them.
    if compiled.client.kind == PlatformKind::Tpu {
        let ProgramShape { parameters, result } = &mut module.shape;
        parameters.iter_mut().chain(&mut result.tuple).for_each(|shape| shape.layout = None);
        result.layout = None;
    }
    signature_of(module, &compiled.client)
}

/// The signature of a module that was only [parsed](super::parse::parse).
pub fn parsed_signature(platform: &Platform, hlo: &[u8]) -> Result<Signature> {
    signature_of(decode::<Parsed>(hlo)?.module, &platform.client)
}

fn signature_of(module: Module, client: &Client) -> Result<Signature> {
    let Module { computations, shape: program, aliases, donors } = module;
    let donated: Vec<u64> = aliases
        .entries
        .iter()
        .map(|alias| alias.parameter)
        .chain(donors.entries.iter().map(|donor| donor.parameter))
        .collect();

    let mut parameters = Vec::new();
    for (i, proto) in program.parameters.iter().enumerate() {
        let role = if donated.contains(&(i as u64)) { Role::Donated } else { Role::Input };
        let name = format!("arg{i}");
        parameters.push(Parameter::new(&name, shape(&name, proto)?, role));
    }
    let results = match program.result.element_type {
        TUPLE => &program.result.tuple[..],
        _ => std::slice::from_ref(&program.result),
    };
    let mut outputs = Vec::new();
    for (i, proto) in results.iter().enumerate() {
        let name = format!("result{i}");
        outputs.push(Output::new(&name, shape(&name, proto)?));
    }
    let instructions = computations.into_iter().flat_map(|computation| computation.instructions);
    let targets: BTreeSet<String> =
        instructions.map(|instruction| instruction.custom_call_target).collect();
    // XLA has targets of its own, and which ops stand behind the shared one shows only when they run.
    let ours = targets.into_iter().filter(|name| name != TARGET && client.is_registered(name));
    let ops = ours
        .map(|name| RequiredOp {
            is_optional: false,
            name,
            version: None,
            platforms: Vec::new(),
            dtypes: Vec::new(),
        })
        .collect();
    Ok(Signature::new(parameters, outputs)?.with_custom_ops(ops))
}

fn shape(name: &str, proto: &ShapeProto) -> Result<Shape> {
    let refuse = |problem: &str| Error::Unsupported(format!("the program's {name} {problem}"));
    let dtype = match proto.element_type {
        TUPLE => {
            return Err(refuse("is a tuple\n  help: export it with flat arguments and results"));
        }
        TOKEN => {
            return Err(refuse(
                "is a token\n  help: export it without ordered effects, such as printing",
            ));
        }
        code => {
            dtype_from_xla(code).ok_or_else(|| refuse("has a dtype that zmlc does not support"))?
        }
    };
    if proto.dynamic.contains(&true) || proto.dims.iter().any(|&size| size < 0) {
        return Err(refuse("has a dynamic shape\n  help: export it again with concrete shapes"));
    }
    if proto.layout.as_ref().is_some_and(|layout| !layout.minor_to_major.iter().rev().is_sorted()) {
        return Err(refuse("is not row-major\n  help: export it again without custom layouts"));
    }
    let shape = Shape::new(dtype, proto.dims.iter().map(|&size| size as usize));
    shape.validate()?;
    Ok(shape)
}
