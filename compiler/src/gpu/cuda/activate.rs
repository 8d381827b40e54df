//! The exact GELU of a product's 16-bit result, in place.
//!
//! cuBLAS has only the approximate one, and XLA never writes over cuBLAS's result, so an encoder's largest value would be held twice.

use zmlc_kernel_abi::{Activation, Float};

use super::{
    launch,
    project::activated,
    ptx::{Address, Global, Int, Kernel},
    trial::Variant,
};
use crate::{
    gpu::replace::Replacement,
    ir::{Binary, Composite, Node, Op, ValueId},
    passes::fusing::{analysis::Analysis, operands::float},
    trace::{node::emit, site::op},
};

const THREADS: usize = 256;
/// The values that a thread has.
const EACH: usize = 8;
/// Fewer values are not worth a kernel of zmlc's.
pub(super) const LEAST: usize = 1 << 18;

pub(super) fn find(analysis: &Analysis<'_>, node: &Node) -> Option<Replacement> {
    let only = |value: ValueId| analysis.maker(value).filter(|_| analysis.uses(value) == 1);
    let (Op::Convert, (Composite::Activation(Activation::Gelu), &[wide])) =
        (&node.op, only(*node.operands.first()?)?.composite()?)
    else {
        return None;
    };
    let (input, shape) = (
        only(wide).filter(|it| it.op == Op::Convert)?.operands[0],
        analysis.shape(node.results[0]).unnamed(),
    );
    let is_product =
        |value: &ValueId| analysis.maker(*value).is_some_and(|it| matches!(it.op, Op::Dot(_)));
    let maker = only(input)?;
    let follows_product = is_product(&input)
        || maker.op == Op::Binary(Binary::Add) && maker.operands.iter().any(is_product);
    let (len, float) = (shape.len(), float(shape.dtype()).filter(|&it| it != Float::F32)?);
    (follows_product
        && analysis.shape(input).same_type(&shape)
        && len % EACH == 0
        && (LEAST..1 << 32).contains(&len))
    .then_some(())?;

    let kernel = Kernel::new(
        &Variant::Gelu(shape.dtype()).name(),
        [(len / EACH).div_ceil(THREADS), THREADS],
        0,
        |_| {
            let index = Int::block() * THREADS + Int::thread();
            let [input, output] = [(); 2]
                .map(|()| Global::parameter().changing().at(index.min(len / EACH - 1), 2 * EACH));
            let words = input.words::<4>().map(|word| {
                let pair = word.widened(float);
                activated(Activation::Gelu, pair[0])
                    .narrowed(activated(Activation::Gelu, pair[1]), float)
            });
            output.store(Some(index.lt(len / EACH)), &words);
        },
    );
    Replacement::new(vec![input], move |given| {
        op("gelu", given, || emit(launch::op(kernel, vec![(0, 0)]), given).result(shape))
    })
}
