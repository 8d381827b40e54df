//! Convolutions and pooling.

use zmlc::{
    nn::Conv,
    ops::{Convolution, PerAxis, Precision, Window},
};

use super::{
    draw::{Draw, Named},
    pointwise::{self, finish},
    products::outputs,
    views::fitted,
};

pub fn image_sizes(draw: &mut Draw) -> Vec<usize> {
    let mut sizes = vec![draw.one_of(&[1, 1, 2, 3]), draw.rng.usize(3..20)];
    if !draw.one_in(4) {
        sizes.push(draw.rng.usize(3..20));
    }
    sizes.insert(if draw.channels_last { sizes.len() } else { 1 }, draw.size());
    sizes
}

/// A value whose first axis counts images, with its other axes' roles.
struct Image {
    value: Named,
    channels: usize,
    spatial: Vec<usize>,
}

impl Image {
    fn of(draw: &mut Draw, mut value: Named) -> Image {
        if !(3..=4).contains(&value.rank()) {
            let sizes = image_sizes(draw);
            value = fitted(draw, value, &sizes);
        }
        let usual = if draw.channels_last { value.rank() - 1 } else { 1 };
        let channels = if draw.one_in(10) { draw.rng.usize(1..value.rank()) } else { usual };
        let mut spatial: Vec<usize> = (1..value.rank()).filter(|&axis| axis != channels).collect();
        if draw.one_in(10) {
            spatial.reverse();
        }
        Image { value, channels, spatial }
    }

    fn pixels(&self) -> usize {
        self.value.shape().len() / self.value.dim(self.channels)
    }
}

/// How a filter moves along one axis.
#[derive(Debug, Clone, Copy)]
struct Slide {
    taps: usize,
    stride: usize,
    dilation: usize,
    pad: [usize; 2],
}

impl Slide {
    const POINT: Slide = Slide { taps: 1, stride: 1, dilation: 1, pad: [0; 2] };

    fn any(draw: &mut Draw, size: usize, transposed: bool) -> Slide {
        let taps = draw.one_of(&[1, 2, 3, 3, 3, 4, 5, 7]);
        let (stride, dilation) = (draw.one_of(&[1, 1, 2, 2, 3]), draw.one_of(&[1, 1, 1, 2, 3]));
        let reach = (taps - 1) * dilation + 1;
        let most =
            if transposed { reach.min(((size - 1) * stride + reach - 1) / 2) } else { reach };
        let mut pad = [(); 2].map(|()| draw.rng.usize(..=most));
        if draw.rng.bool() {
            pad = [(reach - 1) / 2; 2];
        }
        if !transposed {
            pad[1] = pad[1].max(reach.saturating_sub(size + pad[0]));
        }
        Slide { taps, stride, dilation, pad }
    }
}

/// Everything about a convolution but its operands.
#[derive(Debug)]
struct Geometry {
    outputs: usize,
    groups: usize,
    slides: Vec<Slide>,
    /// The output padding.
    transposed: Option<usize>,
    precision: Precision,
}

impl Geometry {
    fn plain(outputs: usize, slides: Vec<Slide>) -> Geometry {
        Geometry { outputs, groups: 1, slides, transposed: None, precision: Precision::Default }
    }

    fn any(draw: &mut Draw, image: &Image) -> Geometry {
        let (inputs, transposed) = (image.value.dim(image.channels), draw.one_in(5));
        let sizes = image.spatial.iter().map(|&axis| image.value.dim(axis));
        let slides: Vec<Slide> = sizes.map(|size| Slide::any(draw, size, transposed)).collect();
        let rows = outputs(draw, image.pixels());
        let (groups, outputs) = match draw.rng.usize(..6) {
            0 | 1 => (inputs, inputs * draw.one_of(&[1, 1, 1, 2])),
            2 | 3 => {
                let groups = (2..inputs).find(|&it| inputs.is_multiple_of(it)).unwrap_or(1);
                (groups, rows.next_multiple_of(groups))
            }
            _ => (1, rows),
        };
        let least = slides.iter().map(|slide| slide.stride).min().unwrap();
        let transposed = transposed.then(|| draw.rng.usize(..least));
        let precision = if draw.one_in(8) { Precision::Highest } else { Precision::Default };
        Geometry { outputs, groups, slides, transposed, precision }
    }

    fn per_axis(&self, number: impl Fn(Slide) -> usize) -> PerAxis {
        match self.slides[..] {
            [down, across] => [number(down), number(across)].into(),
            _ => number(self.slides[0]).into(),
        }
    }

    fn filter(&self, draw: &mut Draw, image: &Image) -> Named {
        let (inputs, groups) = (image.value.dim(image.channels), self.groups);
        let taps: Vec<usize> = self.slides.iter().map(|slide| slide.taps).collect();
        let channels = match self.transposed {
            Some(_) => [inputs, self.outputs / groups],
            None => [self.outputs, inputs / groups],
        };
        draw.factor(
            &[&channels, &taps[..]].concat(),
            inputs / groups * taps.iter().product::<usize>(),
        )
    }

    fn apply(&self, draw: &mut Draw, image: &Image, filter: Named) -> Named {
        let Image { value: x, channels, spatial } = image;
        let options = Convolution::new()
            .axes(*channels, spatial.clone())
            .stride(self.per_axis(|slide| slide.stride))
            .dilation(self.per_axis(|slide| slide.dilation))
            .pad_unevenly(self.per_axis(|slide| slide.pad[0]), self.per_axis(|slide| slide.pad[1]))
            .groups(self.groups)
            .precision(self.precision);
        let options = self.transposed.into_iter().fold(options, Convolution::transposed);
        let (bias, plus) = pointwise::bias(draw, self.outputs);
        let y = Conv::new(*filter, bias).with(options).forward(**x);
        let y = draw.define(
            y,
            format!("conv({x}, {filter}){plus} along {channels} and {spatial:?}, {self:?}"),
        );
        let batch_norms = draw.one_of(&[0, 0, 0, 1, 1, 1, 1, 2]);
        finish(draw, y, *channels, batch_norms)
    }
}

pub fn convolution(draw: &mut Draw, x: Named) -> Named {
    let mut image = Image::of(draw, x);
    let points = vec![Slide::POINT; image.spatial.len()];
    let geometry = match draw.rng.usize(..6) {
        0 => {
            let slide = Slide { stride: draw.one_of(&[1, 1, 2]), ..Slide::POINT };
            Geometry::plain(outputs(draw, image.pixels()), vec![slide; points.len()])
        }
        // Wide enough for Winograd.
        1 if points.len() == 2 && image.pixels() < 1200 => {
            let wide = [32, 33, 48, 64];
            if image.value.dim(image.channels) < 32 {
                let widen = Geometry::plain(draw.one_of(&wide), points);
                let filter = widen.filter(draw, &image);
                image.value = widen.apply(draw, &image, filter);
            }
            let slide = |&axis: &usize| {
                let least = usize::from(image.value.dim(axis) < 3);
                let pad = [(); 2].map(|()| draw.one_of(&[least, 1, 1, 2]));
                Slide { taps: 3, pad, ..Slide::POINT }
            };
            let slides = image.spatial.iter().map(slide).collect();
            Geometry::plain(draw.one_of(&wide), slides)
        }
        _ => Geometry::any(draw, &image),
    };
    let filter = geometry.filter(draw, &image);
    let y = geometry.apply(draw, &image, filter);
    if !draw.one_in(6) {
        return y;
    }
    image.value = draw.operand(&image.value.sizes());
    let tied = geometry.apply(draw, &image, filter);
    draw.define(*y + *tied, format!("{y} + {tied}"))
}

/// A window that always has an element of the input in it.
fn window(draw: &mut Draw, size: usize) -> Window {
    let taps = draw.rng.usize(1..=size.min(4));
    let window = Window::new(taps).stride(draw.one_of(&[1, 2, taps]));
    let window = match draw.rng.usize(..4) {
        0 if 2 * taps <= size => window.dilation(2),
        1 | 2 => window.pad(draw.rng.usize(..taps), draw.rng.usize(..taps)),
        _ => window,
    };
    let window = if draw.one_in(4) { window.ceil() } else { window };
    if draw.rng.bool() { window.exclude_pad() } else { window }
}

pub fn pool(draw: &mut Draw, x: Named) -> Named {
    let Image { value: x, spatial, .. } = Image::of(draw, x);
    let windows: Vec<Window> = spatial.iter().map(|&axis| window(draw, x.dim(axis))).collect();
    let (axes, ones) = (&spatial[..], spatial.iter().map(|&axis| (axis, 1)));
    let (y, how) = match draw.rng.usize(..10) {
        0..4 => (x.max_pool(axes, &windows), format!("max_pool({axes:?}, {windows:?})")),
        4..7 => (x.avg_pool(axes, &windows), format!("avg_pool({axes:?}, {windows:?})")),
        7 => (x.mean(axes), format!("mean({axes:?})")),
        8 => (x.max(axes), format!("max({axes:?})")),
        _ => {
            let gated = *x * x.adaptive_avg_pool(ones).hard_sigmoid();
            (gated, format!("adaptive_avg_pool({axes:?} to 1).hard_sigmoid() * {x}"))
        }
    };
    draw.define(y, format!("{x}.{how}"))
}
