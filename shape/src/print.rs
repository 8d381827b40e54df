//! Showing arrays and untrusted names on a terminal.

use std::fmt::{self, Write};

use crate::{Array, Scalar};

/// Displays text that came from a file with its control and invisible characters escaped.
#[derive(Debug, Clone, Copy)]
pub struct Escaped<'a>(pub &'a str);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = String::new();
        for c in self.0.chars() {
            match c {
                '\'' | '"' | '\\' => text.push(c),
                _ => text.extend(c.escape_debug()),
            }
        }
        f.pad(&text)
    }
}

/// Arrays with more elements than this are shortened to `EDGE` positions at each end of each axis.
const LONG: usize = 1000;
const EDGE: usize = 3;

/// Nested brackets, shortened beyond 1,000 elements. `{:#}` gives each row a line; `{:.3}` rounds floats.
impl fmt::Display for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.shape().is_empty() {
            f.write_str("[]")
        } else {
            write_axis(self, self.bytes(), 0, f)
        }
    }
}

fn write_axis(array: &Array, bytes: &[u8], axis: usize, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let Some(size) = array.shape().sizes().nth(axis) else {
        return fmt::Display::fmt(&Scalar::decode(array.dtype(), bytes), f);
    };
    let new_line = f.alternate() && axis + 1 < array.shape().rank();
    let separator = if new_line { format!(",\n{:1$}", "", axis + 1) } else { ", ".to_owned() };
    let shorten = array.shape().len() > LONG && size > 2 * EDGE;
    let skipped = if shorten { EDGE..size - EDGE } else { size..size };
    let stride = bytes.len() / size;
    f.write_char('[')?;
    for i in (0..skipped.start).chain(skipped.end..size) {
        if i > 0 {
            f.write_str(&separator)?;
        }
        if i == skipped.end {
            write!(f, "...{separator}")?;
        }
        write_axis(array, &bytes[i * stride..][..stride], axis + 1, f)?;
    }
    f.write_char(']')
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shape;

    #[test]
    fn long_arrays_are_shortened() {
        let array = Array::from_scalars(shape![2000; i32], 0..2000).unwrap();
        assert_eq!(array.to_string(), "[0, 1, 2, ..., 1997, 1998, 1999]");
    }

    #[test]
    fn floats_print_briefly() {
        let array = Array::new(shape![4; f32], &[0.1f32, 1e-20, f32::NAN, -3.0]).unwrap();
        assert_eq!(array.to_string(), "[0.1, 1e-20, NaN, -3]");
        let thirds = Array::new(shape![2, 1; f64], &[1.0 / 3.0, -1e-9]).unwrap();
        assert_eq!(format!("{thirds:#.2}"), "[[0.33],\n [0]]");
    }

    #[test]
    fn terminal_escapes_are_shown_not_sent() {
        assert_eq!(Escaped("a\x1b[2J\n\u{202e}é").to_string(), r"a\u{1b}[2J\n\u{202e}é");
    }
}
