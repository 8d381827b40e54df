//! Putting attention together from parts of its keys.
//!
//! A part has its best score, and sums of weights and of values times weights. A weight is 2 to the power of `unit` times a score less the best.

use zmlc_kernel_abi::Float;

use super::ptx::{Address, Global, Int, Kernel, LANES, Real};

/// Stands for the score of no key. Unlike infinity, it can be taken from itself.
pub(super) const LEAST: f32 = f32::MIN;

/// It takes `f32[rows, parts, width + 2]`, which is sums of values, the best score and the weight, and gives `[rows, width]`.
pub(super) fn join([rows, parts, width]: [usize; 3], unit: f32, float: Float) -> Kernel {
    let bytes = 4 * (width + 2);
    Kernel::new("zmlc_join", [rows, width.next_multiple_of(LANES)], 0, |_| {
        let (input, output) =
            (Global::parameter().at(Int::block(), parts * bytes), Global::parameter());
        let feature = Int::thread().min(width - 1);
        let part = |at: usize| {
            let [best, weight] = input.plus(at * bytes + 4 * width).reals();
            [best, weight, input.at(feature, 4).plus(at * bytes).real(Float::F32)]
        };
        let [_, weight, value] = joined((0..parts).map(part).collect(), unit);
        let place = output.at(Int::block() * width + feature, float.size());
        place.store_real(Some(Int::thread().lt(width)), mean(value, weight), float);
    })
}

/// Each is a best score, a weight and a value.
pub(super) fn joined(parts: Vec<[Real; 3]>, unit: f32) -> [Real; 3] {
    let best = parts.iter().fold(Real::from(LEAST), |best, part| part[0].max(best));
    parts.iter().fold([best, 0.0.into(), 0.0.into()], |sums, part| {
        let factor = relative(part[0], best, unit);
        [best, part[1].times_plus(factor, sums[1]), part[2].times_plus(factor, sums[2])]
    })
}

/// The weight of a score.
pub(super) fn relative(score: Real, best: Real, unit: f32) -> Real {
    if unit == 1.0 { (score - best).exp2() } else { ((score - best) * unit).exp2() }
}

/// Zero for a token that sees nothing. Any other has a weight of at least 1.
pub(super) fn mean(value: Real, weight: Real) -> Real {
    value / weight.max(1.0)
}
