//! Choosing how each convolution is computed. Winograd's methods trade memory for multiplications.

use zmlc_kernel_abi::{Filter, Method, PACKED_CHANNELS, Slide};
use zmlc_runtime::ProductType;

use crate::passes::fusing::matrices::SHORTEST;

/// Winograd's methods need this many channels on each side to repay their transforms.
const CHANNELS: usize = 16;

/// Reading one float of a filter from memory takes about as long as this many multiplications.
const FETCH: f64 = 12.0;

/// Transforming one float of a tile, on its way in or out, takes about as long as this many.
const TRANSFORM: f64 = 16.0;

/// Transformed filters may add a third to the weights, or this many bytes if that is more.
const ROOM: usize = 32 << 20;

/// A convolution, whose filter holds the method.
#[derive(Clone, Copy)]
pub(super) struct Choice {
    pub images: usize,
    pub slides: [Slide; 2],
    pub filter: Filter,
    /// Whether its filter is packed only once, and its sums may round more.
    pub may_transform: bool,
}

impl Choice {
    fn suits_winograd(&self) -> bool {
        let Filter { sizes: [outputs, inputs, ..], groups, .. } = self.filter;
        let is_plain = |it: &Slide| [it.taps, it.stride, it.dilation, it.spread] == [3, 1, 1, 1];
        self.may_transform
            && inputs.min(outputs / groups) >= CHANNELS
            && self.slides.iter().all(is_plain)
    }

    /// Its time with a method, in multiplications.
    fn cost(&self, method: Method) -> f64 {
        let Filter { sizes: [outputs, inputs, ..], groups, .. } = self.filter;
        let outputs = (outputs / groups).next_multiple_of(PACKED_CHANNELS);
        // One vector of outputs cannot keep the multipliers busy.
        let slowness = if outputs == PACKED_CHANNELS { 1.5 } else { 1.0 };
        let [outputs, inputs] = [outputs, inputs].map(|size| size as f64);
        // The outputs along a tile's side, the products for a tile, and the work around each.
        let (side, products, transforms) = match method {
            Method::Winograd2 => (2, 16.0, TRANSFORM * (inputs + outputs)),
            Method::Winograd4 => (4, 36.0, TRANSFORM * (inputs + outputs)),
            Method::BF16 => (1, 9.0 / 2.0, 0.0),
            _ => (1, 9.0, 0.0),
        };
        let tiles = self.slides.iter().map(|it| it.outputs.div_ceil(side) as f64).product::<f64>();
        let each = (slowness * inputs * outputs + transforms) * tiles * self.images as f64;
        products * groups as f64 * (each + FETCH * inputs * outputs)
    }

    fn bytes(&self, method: Method) -> usize {
        Filter { method, ..self.filter }.packed_len().saturating_mul(size_of::<f32>())
    }
}

/// Sets the method of each, in a program with this many bytes of weights.
pub(super) fn choose(choices: &mut [Choice], weights: usize, products: ProductType) {
    // Each step to a larger filter that saves time, with what it saves for each byte.
    let mut steps = Vec::new();
    for (index, choice) in choices.iter_mut().enumerate() {
        let Filter { sizes: [outputs, inputs, ..], groups, .. } = choice.filter;
        if groups > 1 && [outputs, inputs] == [groups, 1] {
            choice.filter.method = Method::Depthwise;
        } else if choice.filter.has_narrow_groups() {
            choice.filter.method = Method::Grouped;
        }
        if products == ProductType::BF16
            && choice.may_transform
            && inputs >= SHORTEST
            && inputs % 2 == 0
        {
            choice.filter.method = Method::BF16;
        }
        let (mut from, mut worth) = (choice.filter.method, f64::INFINITY);
        for to in [Method::Winograd2, Method::Winograd4] {
            if choice.suits_winograd() && choice.cost(to) < choice.cost(from) {
                let bytes = choice.bytes(to) - choice.bytes(from);
                worth = worth.min((choice.cost(from) - choice.cost(to)) / bytes as f64);
                steps.push((worth, index, [from, to], bytes));
                from = to;
            }
        }
    }
    steps.sort_by(|a, b| b.0.total_cmp(&a.0));
    let mut room = ROOM.max(weights / 3);
    for (_, index, [from, to], bytes) in steps {
        let method = &mut choices[index].filter.method;
        if *method == from && bytes <= room {
            (*method, room) = (to, room - bytes);
        }
    }
}

#[test]
fn filters_that_save_the_most_for_their_size_are_transformed_first() {
    let layer = |channels: usize, side: usize| Choice {
        images: 8,
        slides: [Slide { taps: 3, pad: 1, ..Slide::pointwise(side) }; 2],
        filter: Filter { sizes: [channels, channels, 3, 3], groups: 1, method: Method::Direct },
        may_transform: true,
    };
    let methods = |weights| {
        let mut layers =
            [layer(8, 56), layer(64, 1), layer(1024, 8), layer(512, 16), layer(64, 56)];
        choose(&mut layers, weights, ProductType::F32);
        layers.map(|layer| layer.filter.method)
    };
    use Method::*;
    assert_eq!(methods(0), [Direct, Direct, Direct, Winograd4, Winograd4]);
    assert_eq!(methods(1 << 30), [Direct, Direct, Winograd4, Winograd4, Winograd4]);
}
