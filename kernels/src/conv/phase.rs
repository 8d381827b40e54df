//! The outputs along one axis that use the same taps.
//!
//! A transposed convolution is a plain one over an input with gaps between its pixels. Every `spread`th
//! output meets the pixels with the same taps, so each such set is a plain convolution with no gaps.

use std::ops::Range;

use zmlc_kernel_abi::Slide;

pub(super) struct Phase {
    /// The first output, and the distance to the next.
    pub outputs: [usize; 2],
    pub count: usize,
    /// How far the window moves over the input from one of these outputs to the next.
    pub advance: usize,
    /// Each tap's number, and the input that it reads for the first output. Both ascend.
    pub taps: Vec<(usize, isize)>,
}

impl Phase {
    /// Output `o` belongs to the phase with index `o % spread`.
    pub fn all(slide: &Slide) -> Vec<Phase> {
        let &Slide { outputs, taps, stride, dilation, spread, pad, .. } = slide;
        let phase = |first: usize| Phase {
            outputs: [first, spread],
            count: (outputs - first).div_ceil(spread),
            advance: stride,
            taps: Vec::new(),
        };
        let mut phases: Vec<Phase> = (0..spread.min(outputs)).map(phase).collect();
        for tap in 0..taps {
            let (offset, spread) = ((tap * dilation) as isize - pad as isize, spread as isize);
            let first = (-offset).rem_euclid(spread);
            if let Some(phase) = phases.get_mut(first as usize) {
                phase.taps.push((tap, (first + offset) / spread));
            }
        }
        phases
    }

    /// Likewise, but where a dilated window is so wide that much of it lies in the padding, each phase
    /// is a run of outputs for which the same taps do not.
    pub fn without_padding(slide: &Slide) -> Vec<Phase> {
        let (all, &Slide { inputs, outputs, taps, dilation, .. }) = (Phase::all(slide), slide);
        let [whole] = &all[..] else { return all };
        if dilation == 1 || 4 * (taps - 1) * dilation < inputs {
            return all;
        }
        let mut runs: Vec<Phase> = Vec::new();
        for output in 0..outputs {
            let taps = whole.taps_within(output, inputs).map(|[tap, input]| (tap, input as isize));
            match runs.last_mut() {
                Some(run) if run.taps.iter().map(|it| it.0).eq(taps.clone().map(|it| it.0)) => {
                    run.count += 1
                }
                _ => runs.push(Phase {
                    outputs: [output, 1],
                    count: 1,
                    taps: taps.collect(),
                    ..*whole
                }),
            }
        }
        runs
    }

    /// The position of its output with this index.
    pub fn output(&self, index: usize) -> usize {
        self.outputs[0] + index * self.outputs[1]
    }

    /// The inputs that some of its outputs reach over, which may lie in the padding.
    pub fn reach(&self, outputs: &Range<usize>) -> Range<isize> {
        let (Some(first), Some(last)) = (self.taps.first(), self.taps.last()) else { return 0..1 };
        let at = |output: usize| (output * self.advance) as isize;
        at(outputs.start) + first.1..at(outputs.end - 1) + last.1 + 1
    }

    /// The taps of one output that lie among `inputs`, each with the input that it reads.
    pub fn taps_within(
        &self,
        output: usize,
        inputs: usize,
    ) -> impl Iterator<Item = [usize; 2]> + Clone {
        let origin = (output * self.advance) as isize;
        let before = |end: isize| self.taps.partition_point(|tap| origin + tap.1 < end);
        let within = &self.taps[before(0)..before(inputs as isize)];
        within.iter().map(move |&(tap, offset)| [tap, (origin + offset) as usize])
    }
}
