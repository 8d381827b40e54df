//! Arithmetic on sizes. Each result is simplified as far as the bounds of its parts allow.

use std::{
    collections::BTreeMap,
    iter,
    ops::{Add, Div, Mul, Neg, Rem, Sub},
};

use super::{Size, Term, Unknown};

/// An exact division is given up after this many steps.
const LONGEST_DIVISION: usize = 1024;

impl Size {
    /// The sum of any terms. One without unknowns is a constant.
    fn gathered(terms: impl IntoIterator<Item = Term>) -> Size {
        let mut factors = BTreeMap::<Vec<Unknown>, i64>::new();
        for (mut unknowns, factor) in terms {
            unknowns.sort_unstable();
            let total = factors.entry(unknowns).or_default();
            *total = total.saturating_add(factor);
        }
        let constant = factors.remove(&[][..]).unwrap_or(0);
        Size::new(factors.into_iter().filter(|it| it.1 != 0).collect(), constant)
    }

    fn all_terms(self) -> impl Iterator<Item = Term> {
        self.terms()
            .iter()
            .cloned()
            .chain((self.constant != 0).then(|| (Vec::new(), self.constant)))
    }

    /// The lesser of the two.
    pub fn minimum(self, other: impl Into<Size>) -> Size {
        self.extreme(other.into(), false)
    }

    /// The greater of the two.
    pub fn maximum(self, other: impl Into<Size>) -> Size {
        self.extreme(other.into(), true)
    }

    fn extreme(self, other: Size, greater: bool) -> Size {
        match (self.is_at_most(other), other.is_at_most(self)) {
            (true, _) if greater => other,
            (_, true) if !greater => other,
            (true, _) | (_, true) => self,
            _ if greater => Size::of(Unknown::Greatest([self.min(other), self.max(other)])),
            _ => Size::of(Unknown::Least([self.min(other), self.max(other)])),
        }
    }

    /// Whether it is known never to be above `other`.
    pub fn is_at_most(self, other: impl Into<Size>) -> bool {
        let other = other.into();
        let plainly = |a: Size, b: Size| a.most() <= b.least() || (a - b).most() <= 0;
        let lower = match self.only_unknown() {
            Some(Unknown::Least(pair)) => pair.iter().any(|&it| plainly(it + self.constant, other)),
            Some(Unknown::Symbol(symbol)) => plainly(symbol.most + self.constant, other),
            _ => false,
        };
        let raised = matches!(other.only_unknown(), Some(Unknown::Greatest(pair)) if pair.iter().any(|&it| plainly(self, it + other.constant)));
        plainly(self, other) || lower || raised
    }

    /// What it is, but for its constant.
    fn only_unknown(self) -> Option<Unknown> {
        let [(unknowns, 1)] = self.terms() else { return None };
        (unknowns.len() == 1).then(|| unknowns[0])
    }

    /// `above` where this is above 0, and else `otherwise`.
    pub fn choose(self, above: impl Into<Size>, otherwise: impl Into<Size>) -> Size {
        let (above, otherwise) = (above.into(), otherwise.into());
        if above == otherwise || Size::from(1).is_at_most(self) {
            above
        } else if self.is_at_most(0) {
            otherwise
        } else {
            Size::of(Unknown::Choice([self, above, otherwise]))
        }
    }

    /// The quotient, rounded up.
    pub fn div_ceil(self, divisor: impl Into<Size>) -> Size {
        let divisor = divisor.into();
        self.exactly_over(divisor).unwrap_or_else(|| (self + divisor - 1) / divisor)
    }

    /// The quotient, if it is known to be whole.
    pub fn exactly_over(self, divisor: impl Into<Size>) -> Option<Size> {
        let leading =
            |size: Size| size.all_terms().max_by(|a, b| (a.0.len(), &a.0).cmp(&(b.0.len(), &b.0)));
        let divisor = divisor.into();
        let (shared, by) = leading(divisor)?;
        if shared.is_empty() {
            let each = self
                .all_terms()
                .map(|(it, factor)| (factor.checked_rem(by)? == 0).then(|| (it, factor / by)));
            return each.collect::<Option<Vec<_>>>().map(Size::gathered);
        }
        let (mut rest, mut quotient) = (self, Size::from(0));
        for _ in 0..LONGEST_DIVISION {
            let Some((mut unknowns, factor)) = leading(rest) else { return Some(quotient) };
            for unknown in &shared {
                unknowns.remove(unknowns.iter().position(|it| it == unknown)?);
            }
            let part = (factor.checked_rem(by)? == 0)
                .then(|| Size::gathered([(unknowns, factor / by)]))?;
            (rest, quotient) = (rest - part * divisor, quotient + part);
        }
        None
    }

    /// Multiples of the divisor are taken out, and a quotient of a quotient becomes one.
    fn over_number(self, divisor: i64) -> Size {
        let (whole, rest): (Vec<Term>, Vec<Term>) =
            self.terms().iter().cloned().partition(|it| it.1 % divisor == 0);
        let whole = whole.into_iter().map(|(it, factor)| (it, factor / divisor));
        let whole = Size::new(whole.collect(), self.constant.div_euclid(divisor));
        if rest.is_empty() {
            return whole;
        }
        let common = rest.iter().fold(divisor, |common, it| common_divisor(common, it.1));
        let rest = rest.into_iter().map(|(it, factor)| (it, factor / common));
        let (rest, divisor) = (
            Size::new(rest.collect(), self.constant.rem_euclid(divisor) / common),
            divisor / common,
        );
        whole
            + match rest.only_unknown() {
                Some(Unknown::Quotient([inner, by]))
                    if by.fixed().is_some_and(|it| it.checked_mul(divisor).is_some()) =>
                {
                    (inner + by * rest.constant) / (by * divisor)
                }
                _ => Size::of(Unknown::Quotient([rest, divisor.into()])),
            }
    }
}

fn common_divisor(a: i64, b: i64) -> i64 {
    if b == 0 { a.saturating_abs() } else { common_divisor(b, a.wrapping_rem(b)) }
}

impl<T: Into<Size>> Add<T> for Size {
    type Output = Size;

    fn add(self, other: T) -> Size {
        let other = other.into();
        match (self.sum, other.sum) {
            (Some(_), Some(_)) => Size::gathered(self.all_terms().chain(other.all_terms())),
            (a, b) => Size { sum: a.or(b), constant: self.constant.saturating_add(other.constant) },
        }
    }
}

impl<T: Into<Size>> Sub<T> for Size {
    type Output = Size;

    fn sub(self, other: T) -> Size {
        self.add(other.into().neg())
    }
}

impl Neg for Size {
    type Output = Size;

    fn neg(self) -> Size {
        self * -1
    }
}

impl<T: Into<Size>> Mul<T> for Size {
    type Output = Size;

    fn mul(self, other: T) -> Size {
        let other = other.into();
        if let (Some(a), Some(b)) = (self.fixed(), other.fixed()) {
            return a.saturating_mul(b).into();
        }
        let times = |(ours, factor): Term| {
            other
                .all_terms()
                .map(move |(theirs, by)| ([&ours[..], &theirs].concat(), factor.saturating_mul(by)))
        };
        Size::gathered(self.all_terms().flat_map(times))
    }
}

/// Rounds down. A divisor of 0 gives 0.
impl<T: Into<Size>> Div<T> for Size {
    type Output = Size;

    fn div(self, divisor: T) -> Size {
        let divisor = divisor.into();
        match divisor.fixed() {
            Some(0) => divisor,
            Some(..0) => -self / -divisor,
            Some(number) => self.over_number(number),
            None => self
                .exactly_over(divisor)
                .unwrap_or_else(|| Size::of(Unknown::Quotient([self, divisor]))),
        }
    }
}

impl<T: Into<Size>> Rem<T> for Size {
    type Output = Size;

    fn rem(self, divisor: T) -> Size {
        let divisor = divisor.into();
        self - self / divisor * divisor
    }
}

impl iter::Sum for Size {
    fn sum<I: Iterator<Item = Size>>(sizes: I) -> Size {
        sizes.fold(0.into(), Add::add)
    }
}

impl iter::Product for Size {
    fn product<I: Iterator<Item = Size>>(sizes: I) -> Size {
        sizes.fold(1.into(), Mul::mul)
    }
}
