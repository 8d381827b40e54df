//! Sizes as messages show them.

use std::fmt;

use super::{Size, Unknown};
use crate::Escaped;

/// What lies deeper, and further terms, are left out.
const DEEPEST: usize = 4;
const MOST_TERMS: usize = 6;

struct Within(Size, usize);

impl fmt::Display for Within {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let &Within(size, depth) = self;
        let (mut terms, inner) = (Vec::from_iter(size.terms()), |it| Within(it, depth + 1));
        terms.sort_by_key(|it| it.1 < 0);
        match size.fixed() {
            Some(number) => return write!(f, "{number}"),
            None if depth > DEEPEST || terms.len() > MOST_TERMS => return f.write_str("..."),
            None => {}
        }
        for (at, &(unknowns, factor)) in terms.iter().enumerate() {
            f.write_str([["", "-"], [" + ", " - "]][at.min(1)][usize::from(*factor < 0)])?;
            let mut parts = Vec::from_iter(
                (factor.unsigned_abs() != 1).then(|| factor.unsigned_abs().to_string()),
            );
            let is_alone = parts.is_empty() && unknowns.len() == 1 && *factor > 0;
            let wrapped = |it: Size| match it.fixed().is_some() || it.symbol().is_some() {
                true => inner(it).to_string(),
                false => format!("({})", inner(it)),
            };
            parts.extend(unknowns.iter().map(|&unknown| match unknown {
                Unknown::Symbol(symbol) if symbol.serial > 0 => {
                    format!("{}{}", symbol.name, symbol.serial)
                }
                Unknown::Symbol(symbol) => Escaped(symbol.name).to_string(),
                Unknown::Quotient([a, b]) if is_alone => format!("{} / {}", wrapped(a), wrapped(b)),
                Unknown::Quotient([a, b]) => format!("({} / {})", wrapped(a), wrapped(b)),
                Unknown::Least([a, b]) => format!("min({}, {})", inner(b), inner(a)),
                Unknown::Greatest([a, b]) => format!("max({}, {})", inner(b), inner(a)),
                Unknown::Choice([test, a, b]) => {
                    format!("({} if {} > 0 else {})", inner(a), inner(test), inner(b))
                }
            }));
            f.write_str(&parts.join(" * "))?;
        }
        match size.constant {
            0 => Ok(()),
            number => {
                write!(f, " {} {}", if number < 0 { '-' } else { '+' }, number.unsigned_abs())
            }
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Within(*self, 0).fmt(f)
    }
}

impl fmt::Debug for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
