//! Small codes packed into words, and GGUF's blocks.

use zmlc_compiler::Tensor;
use zmlc_runtime::{
    DType, Shape,
    shapes::{Escaped, Quantization},
};

use super::{
    Operator, one,
    sizes::{product, regrouped, table},
    values,
};
use crate::{
    arrays::{self, Origin},
    call::Call,
    fault::{Result, ensure, fault},
};

pub(super) const OPERATORS: &[Operator] = &[
    values("DequantizePacked", "format output_dtype shape", |n| {
        let (name, dtype) = (n.need::<&str>("format")?, n.or("output_dtype", DType::F32)?);
        let format = name.strip_prefix("gguf:").and_then(|name| name.parse::<Quantization>().ok());
        let format =
            format.ok_or_else(|| fault!("the format `{}` is not supported", Escaped(name)))?;
        let (shape, blocks) =
            (arrays::shape(&n.need::<Vec<i64>>("shape")?, DType::F32)?, n.known(0)?);
        let flat = Shape::new(DType::F32, [shape.len()]);
        let decode = |_: &mut _| {
            Ok(format.decode(&flat, blocks.bytes())?.reshape(shape.dims())?.convert(dtype)?)
        };
        // A function's node sees other data and attributes in each call.
        let data = match n.input(0)?.weight_name() {
            Some(weight) => format!("weight {weight}"),
            None => format!("{:?}", blocks.bytes()),
        };
        let origin = Origin::Computed(format!("{format} {shape} {dtype} {data}"));
        Ok(vec![n.scope.walk.arrays.borrow_mut().value(origin, &n.node.inputs[0], decode)?])
    }),
    one("Pack", "axis bits group_size output_type radix", pack),
    one("Unpack", "axis bits group_size radix", unpack),
];

/// Each group of codes is one number in the radix, which takes `width` bits of the stream.
struct Coding {
    radix: u64,
    group: usize,
    width: usize,
}

fn coding(n: &Call<'_, '_>) -> Result<Coding> {
    let (radix, group) = match n.get::<usize>("bits")? {
        Some(bits) => (1 << bits.min(9), 1),
        None => (n.need::<usize>("radix")? as u64, n.positive("group_size", None)?),
    };
    let count = radix
        .checked_pow(group as u32)
        .filter(|&count| count < 1 << 63 && (2..=256).contains(&radix));
    let count = count.ok_or_else(|| fault!("{group} codes below {radix} cannot be packed"))?;
    Ok(Coding { radix, group, width: (count - 1).ilog2() as usize + 1 })
}

/// Splits each number along the last axis into `count` digits, the least first.
fn digits(x: Tensor, radix: u64, count: usize) -> Result<Tensor> {
    let places = table(count, DType::U64, |place| radix.pow(place as u32))?;
    let digits = x.convert(DType::U64).unsqueeze(-1) / places % radix;
    Ok(regrouped(digits, x.rank().saturating_sub(1), 2, &[product(&[x.dim(-1), count])]))
}

/// Undoes [`digits`], after adding zeros to fill the last number.
fn numbers(digits: Tensor, radix: u64, count: usize) -> Result<Tensor> {
    let (size, places) =
        (digits.dim(-1), table(count, DType::U64, |place| radix.pow(place as u32))?);
    let whole =
        digits.convert(DType::U64).pad(-1, 0, (size.next_multiple_of(count) - size) as isize, 0);
    Ok((regrouped(whole, digits.rank().saturating_sub(1), 1, &[size.div_ceil(count), count])
        * places)
        .sum(-1))
}

fn pack(n: &Call<'_, '_>) -> Result<Tensor> {
    let (x, Coding { radix, group, width }, word) =
        (n.input(0)?, coding(n)?, n.or("output_type", DType::U8)?);
    ensure!(matches!(word, DType::U8 | DType::U32), "it cannot pack into {word}");
    let axis = n.axis(-1, x.rank())?;
    let bits = digits(numbers(x.move_axis(axis, -1), radix, group)?, 2, width)?;
    Ok(numbers(bits, 2, word.bits())?.convert(word).move_axis(-1, axis))
}

fn unpack(n: &Call<'_, '_>) -> Result<Tensor> {
    let (x, Coding { radix, group, width }, count) = (n.input(0)?, coding(n)?, n.need::<usize>(1)?);
    ensure!(matches!(x.dtype(), DType::U8 | DType::U32), "it cannot unpack {x}");
    let axis = n.axis(-1, x.rank())?;
    let bits = digits(x.move_axis(axis, -1), 2, x.dtype().bits())?
        .slice(-1, ..count.div_ceil(group) * width);
    Ok(digits(numbers(bits, 2, width)?, radix, group)?
        .slice(-1, ..count)
        .convert(DType::U8)
        .move_axis(-1, axis))
}
