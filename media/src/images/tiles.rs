//! Cutting an image into the cells that a language model's tower takes, with the sizes of transformers' processors.

use std::borrow::Cow;

use zmlc_text::{Error, ImageSettings, Picture, Result, Sizing, internal::Tile};

use super::{
    Image,
    resize::{Filter, Taps, mixed},
};

/// No side is made longer for tiles.
const LONGEST: usize = 4096;

/// Pixels, with their height and width.
struct Plane<'a>(Cow<'a, [u8]>, [usize; 2]);

impl Plane<'_> {
    fn resized(&self, sizes: [usize; 2], filter: Filter) -> Plane<'_> {
        if sizes == self.1 {
            return Plane(Cow::Borrowed(&self.0), sizes);
        }
        let [down, across] = [0, 1]
            .map(|axis| Taps::new(filter, [self.1[axis], sizes[axis]], 0..sizes[axis], false));
        Plane(mixed(&self.0, self.1[1], [&down, &across]).into(), sizes)
    }

    /// The tile of `grid` cells whose first is `from`.
    fn tile(&self, settings: &ImageSettings, [from, grid]: [[usize; 2]; 2], label: String) -> Tile {
        let (&ImageSettings { cell, window, .. }, mut tile) =
            (settings, Tile { label, grid, places: Vec::new(), bytes: Vec::new() });
        let pairs = |[rows, columns]: [usize; 2]| {
            (0..rows).flat_map(move |row| (0..columns).map(move |column| [row, column]))
        };
        for [row, column] in pairs(grid.map(|it| it.div_ceil(window))).flat_map(|at| {
            pairs([window; 2]).map(move |it| [0, 1].map(|axis| at[axis] * window + it[axis]))
        }) {
            let is_real = row < grid[0] && column < grid[1];
            tile.places.push(if is_real { [row as i32, column as i32] } else { [-1; 2] });
            for y in (0..cell).filter(|_| is_real) {
                tile.bytes.extend(
                    &self.0[3
                        * (((from[0] + row) * cell + y) * self.1[1] + (from[1] + column) * cell)..]
                        [..3 * cell],
                );
            }
            tile.bytes.resize(3 * cell * cell * tile.places.len(), 0);
        }
        tile
    }
}

/// The rows and the columns of cells for an image of these `sides`, where there is one tile.
fn grid(sides: [usize; 2], cell: usize, sizing: &Sizing) -> Result<[usize; 2]> {
    let (sides, cell) = (sides.map(|it| it as f64), cell as f64);
    let (area, cells) =
        (sides[0] * sides[1], |rule: &dyn Fn(f64) -> f64| sides.map(|it| rule(it) as usize));
    Ok(match *sizing {
        Sizing::Area { .. } if sides[0].max(sides[1]) > 200.0 * sides[0].min(sides[1]) => {
            return Err(Error::Invalid(format!(
                "the image is {} by {} pixels, but the model takes none that is over 200 times as long as it is wide",
                sides[1], sides[0]
            )));
        }
        Sizing::Area { least, most } => {
            let nearest = cells(&|it| (it / cell).round_ties_even());
            match (nearest[0] * nearest[1]) as f64 * cell * cell {
                pixels if pixels > most as f64 => {
                    cells(&|it| (it / (area / most as f64).sqrt() / cell).max(1.0))
                }
                pixels if pixels < least as f64 => {
                    cells(&|it| (it * (least as f64 / area).sqrt() / cell).ceil())
                }
                _ => nearest,
            }
        }
        Sizing::Budget(most) => {
            match cells(&|it| (most as f64 * cell * cell / area).sqrt() * it / cell) {
                [0, _] => [1, ((sides[1] / sides[0]) as usize).clamp(1, most)],
                [_, 0] => [((sides[0] / sides[1]) as usize).clamp(1, most), 1],
                both => both,
            }
        }
        Sizing::Square | Sizing::Tiles { .. } => [1; 2],
    })
}

/// `sides` in their proportions, with the longer at `longest`. `round` settles the other.
fn with_longest(
    [height, width]: [usize; 2],
    longest: usize,
    round: impl Fn(usize) -> usize,
) -> [usize; 2] {
    let ratio = width as f64 / height as f64;
    if width >= height {
        [round((longest as f64 / ratio) as usize), longest]
    } else {
        [longest, round((longest as f64 * ratio) as usize)]
    }
}

impl Picture for Image {
    fn tiles(&self, settings: &ImageSettings) -> Result<Vec<Tile>> {
        let ImageSettings { cell, ref sizing, ref around, .. } = *settings;
        let filter = serde_json::from_value(settings.filter.as_str().into())
            .map_err(|it| Error::Invalid(format!("the model's filter is unknown: {it}")))?;
        let own =
            Plane(Cow::Borrowed(&self.0), [self.height(), self.width()].map(|it| it as usize));
        let whole = |plane: &Plane<'_>, grid: [usize; 2], before: &str| {
            plane.resized(grid.map(|it| it * cell), filter).tile(
                settings,
                [[0; 2], grid],
                [before, &around[0]].concat(),
            )
        };
        let Sizing::Tiles { longest, label } = sizing else {
            return Ok(vec![whole(&own, grid(own.1, cell, sizing)?, "")]);
        };

        let sides = with_longest(own.1, *longest, |it| it.next_multiple_of(2).max(1));
        let scaled = own.resized(
            if *longest > LONGEST { with_longest(sides, LONGEST, |it| it.max(1)) } else { sides },
            filter,
        );
        let sides =
            with_longest(scaled.1, scaled.1[0].max(scaled.1[1]).next_multiple_of(cell), |it| {
                it.max(1).next_multiple_of(cell)
            });
        let Some(label) = label.as_ref().filter(|_| sides != [cell; 2]) else {
            return Ok(vec![whole(&scaled, [1; 2], "")]);
        };
        let (filled, [rows, columns]) = (scaled.resized(sides, filter), sides.map(|it| it / cell));
        let tile = |at: usize| {
            let (row, column) = (at / columns, at % columns);
            let label = label
                .replace("{row}", &(row + 1).to_string())
                .replace("{column}", &(column + 1).to_string());
            filled.tile(
                settings,
                [[row, column], [1; 2]],
                if row > 0 && column == 0 { format!("\n{label}") } else { label },
            )
        };
        Ok((0..rows * columns).map(tile).chain([whole(&filled, [1; 2], "\n\n")]).collect())
    }
}
