//! From an image to a model's input.

use serde::Deserialize;

use super::{
    Image,
    resize::{Filter, Taps},
};
use crate::{Error, Result};

/// The keys of the entry's asset that describe its input.
#[derive(Debug, Deserialize)]
pub(super) struct Preparation {
    side: u16,
    crop: f64,
    mean: Vec<f32>,
    std: Vec<f32>,
    /// An older ResNet's artifact has only the keys above.
    image: Option<Steps>,
}

#[derive(Debug, Clone, Deserialize)]
struct Steps {
    /// A height and a width, or the length of the shorter side.
    resize: Option<Vec<u16>>,
    /// Whether the centre is then cut out, or padded with black, to the input's size.
    crops: bool,
    filter: Filter,
    scale: f64,
}

impl Preparation {
    /// Appends the planes of `image`, for an input of these channels, height and width.
    pub fn apply(
        &self,
        image: &Image,
        [channels, height, width]: [usize; 3],
        out: &mut Vec<f32>,
    ) -> Result<()> {
        let Steps { resize, crops, filter, scale } = self.image.clone().unwrap_or_else(|| {
            let shorter = (f64::from(self.side) / self.crop.min(1.0)) as u16;
            Steps {
                resize: Some(vec![shorter]),
                crops: true,
                filter: Filter::Bicubic,
                scale: 1.0 / 255.0,
            }
        });
        let (old, wanted) =
            ([image.height(), image.width()].map(|it| it as usize), [height, width]);
        let new = match resize.as_deref() {
            Some(&[height, width]) => [height, width].map(usize::from),
            Some(&[shorter]) => old.map(|side| side * usize::from(shorter) / old[0].min(old[1])),
            _ => old,
        };
        if !crops && new != wanted || new.contains(&0) {
            let (given, wanted) =
                (format!("{} by {}", old[1], old[0]), format!("{width} by {height}"));
            return Err(Error::Invalid(format!(
                "the image is {given} pixels, but the model takes {wanted} and does not resize"
            )));
        } else if ![1, 3].contains(&channels) || self.mean.len().min(self.std.len()) < channels {
            return Err(Error::Invalid(format!(
                "the model takes {channels} channels, which an image does not give"
            )));
        }

        // Only what the crop keeps is computed, so a long thin image costs no more than a square one.
        let kept = [0, 1].map(|axis| new[axis].min(wanted[axis]));
        let [down, across] = [0, 1].map(|axis| {
            let start = (new[axis] - kept[axis]) / 2;
            Taps::new(filter, [old[axis], new[axis]], start..start + kept[axis])
        });
        let (rows, mut narrow, mut pixels) = (down.span(), Vec::new(), Vec::new());
        for row in image.0.chunks_exact(3 * old[1]).take(rows.end).skip(rows.start) {
            across.apply(row, [0, 3], &mut narrow);
        }
        down.apply(&narrow, [rows.start, 3 * kept[1]], &mut pixels);

        let [top, left] = [0, 1].map(|axis| (wanted[axis] - kept[axis]) / 2);
        for (channel, (mean, std)) in self.mean.iter().zip(&self.std).enumerate().take(channels) {
            let byte = |y: usize, x: usize| {
                let (y, x) = (y.checked_sub(top)?, x.checked_sub(left).filter(|&x| x < kept[1])?);
                let rgb = pixels.get(3 * (y * kept[1] + x)..)?.first_chunk::<3>()?.map(f32::from);
                Some(if channels == 1 {
                    (0.299 * rgb[0] + 0.587 * rgb[1] + 0.114 * rgb[2]).round()
                } else {
                    rgb[channel]
                })
            };
            out.extend((0..height * width).map(|at| {
                (byte(at / width, at % width).unwrap_or(0.0) * scale as f32 - mean) / std
            }));
        }
        Ok(())
    }
}
