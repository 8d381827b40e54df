//! Float windows over images of bytes. The usual depthwise ones read the bytes themselves. For any other, each strip
//! of rows is widened, computed and stored while it is in the cache.

use crate::{
    Cpu, Misfit, Out, OutBytes, Scaling, Tail, fits,
    integer::Rows,
    output::Room,
    panel::part,
    pool::Pool,
    scratch::{Scratch, Use},
    simd::{Integers, dispatch_floats, vectorized},
    volume,
};
use std::ops::Range;

use zmlc_kernel_abi::{ConvLayout, Method, PoolLayout};

use super::{
    Stage,
    chain::strip,
    channelwise::find_lines,
    check_slides,
    phase::Phase,
    sliding::{Images, PIXELS, Sliding},
};

/// The floats that a strip should read and make, if the threads then have enough of them.
const STRIP: usize = 48 << 10;
const STRIPS: usize = 4;
/// The floats that the steps after it take at a time, which stay in the first-level cache.
const PIECE: usize = 4096;

/// What is made of each window. Neither may spread its rows, and a convolution may add no array.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub enum FloatWindow<'a> {
    Conv(Stage<'a>),
    Pool(PoolLayout),
}

impl Cpu {
    /// Slides `window` over the values of dense bytes.
    pub fn slide_over_bytes(
        &self,
        window: &FloatWindow<'_>,
        (input, scaling): (&[u8], Scaling),
        tail: &Tail<'_>,
        out: OutBytes<'_>,
    ) -> Result<(), Misfit> {
        let len = out.0.len() / tail.size();
        let (images, [down, across], channels) = match window {
            FloatWindow::Conv(stage @ Stage { layout, finish, .. }) => {
                stage.check(input.len(), len)?;
                fits(layout.runs_in_strips() && layout.is_dense(), "layout")?;
                fits(finish.before.or(finish.after).is_none(), "residual")?;
                (layout.images, layout.slides, [layout.input_sizes()[3], layout.filter.sizes[0]])
            }
            &FloatWindow::Pool(PoolLayout { images, slides, channels, .. }) => {
                check_slides(images, &slides, channels, len)?;
                fits(slides[0].spread == 1, "layout")?;
                (images, slides, [channels; 2])
            }
        };
        let rows = [volume([across.inputs, channels[0]]), across.outputs * channels[1]];
        fits(input.len() == volume([images, down.inputs, rows[0]]), "input")?;
        tail.check(len)?;
        let (room, alone) =
            (&Room::new(out, len, tail.size())?, Cpu { pool: Pool::new(1), ..*self });

        let share = (images * down.outputs).div_ceil(STRIPS * self.pool.threads());
        let height = (STRIP / (rows[0] * down.stride + rows[1])).min(share).max(2);
        let (strips, work) =
            (down.outputs.div_ceil(height), volume([len, down.taps, across.taps, 4]));
        let strips = if images == 1 {
            strips.next_multiple_of(self.pool.threads()).min(down.outputs)
        } else {
            strips
        };
        self.pool.for_each(images * strips, work, |task| {
            let (image, made) = (task / strips, part(down.outputs, strips, task % strips));
            if let FloatWindow::Conv(stage) = window {
                let (rows, input) = (
                    image * down.outputs + made.start..image * down.outputs + made.end,
                    Images::Bytes(input, scaling),
                );
                // SAFETY: all was checked, and no other task has these rows.
                if dispatch_floats!(self.level, |s| unsafe {
                    slide_directly(s, stage, input, rows, (tail, room))
                }) {
                    return;
                }
            }
            let (read, slide) = strip(down, &made);
            let bytes =
                &input[(image * down.inputs + read.start) * rows[0]..][..read.len() * rows[0]];
            let (mut scratch, len) = (Scratch::take(Use::Job), made.len() * rows[1]);
            let [wide, values] =
                scratch.floats([bytes.len(), len].map(|it| it.next_multiple_of(16)));
            dispatch_floats!(self.level, |s| widen(s, (bytes, scaling), wide));
            let (wide, slides, out) =
                (&wide[..bytes.len()], [slide, across], Out::from(&mut values[..len]));
            match *window {
                FloatWindow::Conv(stage) => {
                    let layout = ConvLayout { images: 1, slides, ..stage.layout };
                    Stage { layout, ..stage }.run(&alone, wide, &out);
                }
                FloatWindow::Pool(layout) => {
                    alone.run_pool(&PoolLayout { images: 1, slides, ..layout }, wide, &out)
                }
            }
            let start = (image * down.outputs + made.start) * rows[1];
            for at in (0..len).step_by(PIECE) {
                let rows = Rows::line(&mut values[at..len.min(at + PIECE)], start + at);
                // SAFETY: the tail was checked, and no other task has these rows of this image.
                dispatch_floats!(self.level, |s| unsafe { tail.finish(s, rows, room) });
            }
        });
        Ok(())
    }
}

/// Computes some rows, which are counted through all images, or gives false if there is no loop for this window.
///
/// # Safety
/// All must fit, and nothing else may use these rows of the room meanwhile.
unsafe fn slide_directly<S: Integers>(
    s: S,
    &Stage { layout: ConvLayout { slides, filter, .. }, weights, finish }: &Stage<'_>,
    input: Images<'_>,
    rows: Range<usize>,
    (tail, room): (&Tail<'_>, &Room<'_>),
) -> bool {
    let (channels, width) = (filter.sizes[0], slides[1].outputs);
    let sliding = (filter.method == Method::Depthwise)
        .then(|| Sliding::new::<S>((slides, channels), input, (weights, finish)));
    let Some(mut sliding) = sliding.flatten() else { return false };
    let (mut scratch, pixels) =
        (Scratch::take(Use::Piece), (PIECE / channels / PIXELS).max(1) * PIXELS);
    let ([values], phases, mut lines) =
        (scratch.floats([pixels * channels]), Phase::all(&slides[0]), Vec::new());
    for row in rows {
        find_lines(&slides, &phases, row, &mut lines);
        for first in (0..width).step_by(pixels) {
            let outputs = first..width.min(first + pixels);
            let values = &mut values[..outputs.len() * channels];
            // SAFETY: the caller's promise, and the scratch memory is this task's own.
            unsafe {
                sliding.run(s, &lines, outputs, (&Out::from(&mut *values), 0));
                tail.finish(s, Rows::line(values, (row * width + first) * channels), room);
            }
        }
    }
    true
}

/// `wide` has room for whole vectors.
fn widen<S: Integers>(s: S, (bytes, scaling): (&[u8], Scaling), wide: &mut [f32]) {
    assert!(wide.len() >= bytes.len().next_multiple_of(S::LANES));
    // SAFETY: each vector starts among the bytes, and has room.
    vectorized!(s, unsafe {
        let (from, len, to, scaling) = (bytes.as_ptr(), bytes.len(), wide.as_mut_ptr(), scaling);
        let whole = len - len % S::LANES;
        for at in (0..whole).step_by(S::LANES) {
            s.store(to.add(at), scaling.load(s, from.add(at), S::LANES));
        }
        if whole < len {
            s.store(to.add(whole), scaling.load(s, from.add(whole), len - whole));
        }
    })
}
