//! Refusing a plan that does not fit its signature. Nothing after this checks an index or a size.

use zmlc_kernel_abi::{Argument, Derivation, Description, JOINED_ALIGNMENT, Plan, Step, VERSION};
use zmlc_shape::Escaped;

use super::{results, schedule::schedule, shape};
use crate::{DType, Error, Parameter, Result, Role, Signature, platform::memory::device_bytes};

/// A plan may hold this many times the bytes of its weights and constants at once, and [`SLACK`] more.
const GROWTH: u64 = 16;
const SLACK: u64 = 256 << 20;

/// `origin` names what holds the plan.
pub(crate) fn check(plan: &Plan, signature: &Signature, origin: &str) -> Result<()> {
    let whole = || {
        for (index, step) in plan.steps.iter().enumerate() {
            check_step(step, &plan.steps[..index], signature.parameters())
                .map_err(|problem| format!("step {index} {problem}"))?;
        }
        check_arguments(plan, signature)?;
        check_memory(plan, signature)
    };
    whole().map_err(|problem| Error::Damaged {
        origin: origin.to_owned(),
        problem: format!("in its plan of derived weights, {problem}"),
    })
}

fn check_arguments(plan: &Plan, signature: &Signature) -> Result<(), String> {
    let as_they_are = (0..signature.parameters().len()).map(Argument::Parameter);
    if signature.device_count() > 1
        && (plan.workspace > 0 || !as_they_are.eq(plan.arguments.iter().copied()))
    {
        return Err("the program is sharded, and a plan is for one device".into());
    }
    let parameters = signature.parameters();
    for (position, input) in parameters.iter().enumerate() {
        if input.role != Role::Weight
            && plan.arguments.get(position) != Some(&Argument::Parameter(position))
        {
            return Err(format!("input `{}` is not argument {position}", Escaped(&input.name)));
        }
    }
    for (position, argument) in plan.arguments.iter().enumerate() {
        match *argument {
            Argument::Derived(index) if index >= plan.steps.len() => {
                return Err(format!("argument {position} is the missing step {index}"));
            }
            Argument::Parameter(at) if at >= parameters.len() => {
                return Err(format!("argument {position} is the missing parameter {at}"));
            }
            Argument::Parameter(at) if at != position && parameters[at].role != Role::Weight => {
                let name = Escaped(&parameters[at].name);
                return Err(format!("argument {position} repeats the input `{name}`"));
            }
            _ => {}
        }
    }
    Ok(())
}

fn check_memory(plan: &Plan, signature: &Signature) -> Result<(), String> {
    let constants = plan.steps.iter().map(|step| match &step.derivation {
        Derivation::Constant(bytes) => bytes.len() as u64,
        _ => 0,
    });
    let weights = signature.weights().map(|weight| device_bytes(&weight.shape));
    let sources = weights.chain(constants).fold(0, u64::saturating_add);
    let limit = sources.saturating_mul(GROWTH).saturating_add(SLACK);

    let mut kept = vec![false; plan.steps.len()];
    results(plan).for_each(|step| kept[step] = true);
    let (bytes, mut live) = (|step: usize| shape(&plan.steps[step]).byte_size() as u128, 0);
    for turn in schedule(plan, results(plan)) {
        live += bytes(turn.step);
        if live > u128::from(limit) {
            return Err(format!(
                "step {} brings the memory in use to {live} bytes, and {sources} bytes of weights allow {limit}",
                turn.step
            ));
        }
        live -= turn.dead.into_iter().filter(|&step| !kept[step]).map(bytes).sum::<u128>();
    }
    Ok(())
}

/// The problem completes "step 3 ...".
fn check_step(step: &Step, earlier: &[Step], parameters: &[Parameter]) -> Result<(), String> {
    let own = shape(step);
    own.validate().map_err(|why| format!("has no valid shape: {why}"))?;
    let operand = |&index: &usize| {
        earlier.get(index).ok_or_else(|| format!("uses step {index}, which is not before it"))
    };
    let operands: Vec<&Step> = step.operands.iter().map(operand).collect::<Result<_, _>>()?;
    let floats = step.float.is_some() && operands.iter().all(|operand| operand.float.is_some());
    let (verb, fits) = match (&step.derivation, &operands[..]) {
        (&Derivation::Weight(position), []) => {
            let weight = parameters.get(position).filter(|it| it.role == Role::Weight);
            let Some(Parameter { name, shape: theirs, .. }) = weight else {
                return Err(format!("reads parameter {position}, which is not a weight"));
            };
            // As `u8`, a step has the bytes of a weight of any type.
            let typed = [DType::U8, theirs.dtype()].contains(&own.dtype());
            return match typed && own.byte_size() == theirs.byte_size() {
                true => Ok(()),
                false => Err(format!("is {own}, but weight `{}` is {theirs}", Escaped(name))),
            };
        }
        (Derivation::Constant(bytes), []) => {
            return match bytes.len() == own.byte_size() {
                true => Ok(()),
                false => Err(format!("is {own}, but holds {} bytes", bytes.len())),
            };
        }
        (Derivation::Kernel(bytes), _) => return check_kernel(bytes, operands.len()),
        (Derivation::View { start, strides }, [from]) => (
            "a view within",
            step.float == from.float && is_within(*start, &step.sizes, strides, shape(from).len()),
        ),
        (Derivation::Unary(_), [from]) => {
            ("a function of", floats && own.len() == shape(from).len())
        }
        (Derivation::Binary(_), [left, right]) => {
            ("a function of", floats && left.sizes == step.sizes && right.sizes == step.sizes)
        }
        (Derivation::Sum(axes), [from]) => {
            ("that sum of", floats && summed_len(&from.sizes, axes) == Some(own.len()))
        }
        (&Derivation::Concat(axis), [_, ..]) => {
            ("that concatenation of", is_concatenation(step, &operands, axis))
        }
        (Derivation::Fp8Scales, [matrix]) => ("the scales of", are_scales(step, matrix)),
        (Derivation::Fp8, [matrix, scales]) => (
            "the fp8 form of",
            step.float.is_none() && step.sizes == matrix.sizes && are_scales(scales, matrix),
        ),
        (Derivation::Join, _) => ("the joined bytes of", is_join(own.byte_size(), &operands)),
        _ => return Err(format!("cannot have {} operand(s)", operands.len())),
    };
    if fits {
        return Ok(());
    }
    const SHOWN: usize = 4;
    let shapes: Vec<String> = operands.iter().take(SHOWN).map(|it| shape(it).to_string()).collect();
    let more = if operands.len() > SHOWN { ", ..." } else { "" };
    Err(format!("is {own}, which is not {verb} {}{more}", shapes.join(", ")))
}

/// The kernel itself checks the sizes of what it is given.
fn check_kernel(bytes: &[u8], operands: usize) -> Result<(), String> {
    let description = Description::decode(bytes)
        .ok_or_else(|| format!("calls a kernel that is not among those of version {VERSION}"))?;
    match description.buffers.iter().find(|&&place| usize::from(place) > operands) {
        Some(place) => Err(format!("has {operands} operand(s), but its kernel takes {place}")),
        None => Ok(()),
    }
}

fn are_scales(scales: &Step, matrix: &Step) -> bool {
    matrix.float.is_some()
        && matrix.sizes.len() == 2
        && shape(scales) == crate::shape![matrix.sizes[0]; f32]
}

fn is_within(start: usize, sizes: &[usize], strides: &[i64], len: usize) -> bool {
    if sizes.len() != strides.len() || sizes.contains(&0) {
        return sizes.len() == strides.len();
    }
    // The sizes of a valid shape add up to less than 2^63, so no sum here passes 2^127.
    let (mut first, mut last) = (start as i128, start as i128);
    for (&size, &stride) in sizes.iter().zip(strides) {
        let reach = (size as i128 - 1) * i128::from(stride);
        *(if reach < 0 { &mut first } else { &mut last }) += reach;
    }
    first >= 0 && last < len as i128
}

/// `None` unless `axes` are distinct axes of `sizes`.
fn summed_len(sizes: &[usize], axes: &[usize]) -> Option<usize> {
    let kept: Vec<usize> = (0..sizes.len()).filter(|axis| !axes.contains(axis)).collect();
    (kept.len() + axes.len() == sizes.len()).then(|| kept.iter().map(|&at| sizes[at]).product())
}

fn is_concatenation(step: &Step, operands: &[&Step], axis: usize) -> bool {
    let beside = |part: &&Step| {
        let mut pairs = part.sizes.iter().zip(&step.sizes).enumerate();
        (part.float, part.sizes.len()) == (step.float, step.sizes.len())
            && pairs.all(|(at, (theirs, ours))| at == axis || theirs == ours)
    };
    axis < step.sizes.len()
        && operands.iter().all(beside)
        && operands.iter().map(|part| part.sizes[axis]).fold(0, usize::saturating_add)
            == step.sizes[axis]
}

/// The last operand may be padded like the others.
fn is_join(bytes: usize, operands: &[&Step]) -> bool {
    let padded = |end: u128| end.next_multiple_of(JOINED_ALIGNMENT as u128);
    let end = operands.iter().fold(0, |end, part| padded(end) + shape(part).byte_size() as u128);
    [end, padded(end)].contains(&(bytes as u128))
}
