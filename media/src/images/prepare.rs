//! From an image to a model's input.

use serde::Deserialize;

use super::{
    Image,
    resize::{Filter, Taps, mixed},
};
use crate::{Error, Result};

/// The keys of the entry's asset that describe its input.
#[derive(Debug, Clone, Deserialize)]
pub(super) struct Preparation {
    #[serde(default)]
    side: u16,
    #[serde(default)]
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
    /// Whether it rounds as Pillow and torchvision's transforms do, which timm uses.
    #[serde(default)]
    is_pillows: bool,
}

impl Preparation {
    /// The sizes that it resizes to.
    pub fn sizes(&self) -> &[u16] {
        self.image.iter().find_map(|it| it.resize.as_deref()).unwrap_or_default()
    }

    /// The same, but for an image of this height and width.
    pub fn resizing(&self, sizes: [usize; 2]) -> Preparation {
        let image = self
            .image
            .clone()
            .map(|it| Steps { resize: Some(sizes.map(|side| side as u16).into()), ..it });
        Preparation { image, ..self.clone() }
    }

    /// Appends the planes of `image`, for an input of these channels, height and width.
    pub fn apply(
        &self,
        image: &Image,
        [channels, height, width]: [usize; 3],
        out: &mut Vec<f32>,
    ) -> Result<()> {
        let Steps { resize, crops, filter, scale, is_pillows } =
            self.image.clone().unwrap_or_else(|| {
                let shorter = (f64::from(self.side) / self.crop.min(1.0)) as u16;
                Steps {
                    resize: Some(vec![shorter]),
                    crops: true,
                    filter: Filter::Bicubic,
                    scale: 1.0 / 255.0,
                    is_pillows: false,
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
            let half = (new[axis] - kept[axis]) as f64 / 2.0;
            let start = if is_pillows { half.round_ties_even() } else { half } as usize;
            Taps::new(filter, [old[axis], new[axis]], start..start + kept[axis], is_pillows)
        });
        let pixels = mixed(&image.0, old[1], [&down, &across]);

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
