//! Sizes that are known only when a program is called, as expressions.
//!
//! A size is a polynomial with integer factors, whose unknowns are symbols, quotients, minima and choices. It is kept in one
//! canonical form, so two sizes that are spelled differently are usually equal as values of this type too.

mod algebra;
mod bounds;
mod print;

use std::{
    cmp::Ordering,
    collections::{BTreeSet, HashMap, HashSet},
    hash::{DefaultHasher, Hash, Hasher},
    ops::RangeInclusive,
    sync::{LazyLock, Mutex, PoisonError},
};

/// The size of an axis, or an integer that follows from sizes. It is a plain number, or else it varies from call to call.
///
/// Arithmetic on sizes gives sizes. `/` rounds down, and `%` is its remainder.
///
/// ```
/// use zmlc_shape::Size;
///
/// let samples = Size::range("samples", 400..=16_000);
/// let frames = (samples - 400) / 320 + 1;
/// assert_eq!((frames.fixed(), frames.least(), frames.most()), (None, 1, 49));
/// assert_eq!((frames * 4 + 2) / 4, frames);
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Size {
    sum: Option<&'static Sum>,
    constant: i64,
}

/// Terms in ascending order, of which there is at least one. Each distinct sum is stored once.
struct Sum {
    terms: Vec<Term>,
    bounds: [i128; 2],
    /// A hash of the terms, which orders sums alike in every process.
    key: u64,
}

/// Unknowns in ascending order, of which there is at least one, and their factor.
type Term = (Vec<Unknown>, i64);

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Unknown {
    Symbol(Symbol),
    Quotient([Size; 2]),
    Least([Size; 2]),
    Greatest([Size; 2]),
    /// The second where the first is above 0, and else the third.
    Choice([Size; 3]),
}

/// An integer that each call gives or computes.
#[doc(hidden)]
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Symbol {
    pub name: &'static str,
    /// 0 for a range, which its name identifies. Those that a program computes are numbered from 1.
    pub serial: usize,
    pub least: i64,
    pub most: Size,
}

/// One operation of a size's computation, on values of some type.
#[doc(hidden)]
#[derive(Debug, Clone, Copy)]
pub enum Step<T> {
    Number(i64),
    Symbol(Symbol),
    Add([T; 2]),
    Multiply([T; 2]),
    Quotient([T; 2]),
    Least([T; 2]),
    Greatest([T; 2]),
    /// The second where the first is above 0, and else the third.
    Choice([T; 3]),
}

impl PartialEq for Sum {
    fn eq(&self, other: &Sum) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Sum {}

impl Hash for Sum {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key.hash(state);
    }
}

impl PartialOrd for Sum {
    fn partial_cmp(&self, other: &Sum) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Sum {
    fn cmp(&self, other: &Sum) -> Ordering {
        match self == other {
            true => Ordering::Equal,
            false => self.key.cmp(&other.key).then_with(|| self.terms.cmp(&other.terms)),
        }
    }
}

impl Size {
    /// A size that each call chooses from a range. Within a program, one name means one size.
    pub fn range(name: &str, sizes: RangeInclusive<usize>) -> Size {
        let (least, most) = sizes.into_inner();
        let [least, most] = [least, most].map(Size::from);
        Symbol { name: interned(name), serial: 0, least: least.constant, most }.into()
    }

    /// Its value, unless it varies.
    pub fn fixed(self) -> Option<i64> {
        self.sum.is_none().then_some(self.constant)
    }

    /// A number that it is never below.
    pub fn least(self) -> i64 {
        self.bounds()[0].clamp(i64::MIN.into(), i64::MAX.into()) as i64
    }

    /// A number that it is never above.
    pub fn most(self) -> i64 {
        self.bounds()[1].clamp(i64::MIN.into(), i64::MAX.into()) as i64
    }

    /// The symbol that it is, if it is nothing else.
    #[doc(hidden)]
    pub fn symbol(self) -> Option<Symbol> {
        match (self.terms(), self.constant) {
            ([(unknowns, 1)], 0) => match unknowns[..] {
                [Unknown::Symbol(symbol)] => Some(symbol),
                _ => None,
            },
            _ => None,
        }
    }

    /// The symbols that its value is computed from.
    #[doc(hidden)]
    pub fn symbols(self) -> BTreeSet<Symbol> {
        let mut found = BTreeSet::new();
        self.compute(&mut HashMap::new(), &mut |step| {
            if let Step::Symbol(symbol) = step {
                found.insert(symbol);
            }
        });
        found
    }

    /// How many terms it has, apart from its constant.
    #[doc(hidden)]
    pub fn term_count(self) -> usize {
        self.terms().len()
    }

    /// Computes it through `apply`. `known` has the values of sizes that were computed before, and gets those of its parts.
    #[doc(hidden)]
    pub fn compute<T: Copy>(
        self,
        known: &mut HashMap<Size, T>,
        apply: &mut dyn FnMut(Step<T>) -> T,
    ) -> T {
        if let Some(&value) = known.get(&self) {
            return value;
        }
        let mut of = |size: Size| size.compute(known, apply);
        let step = match (self.terms(), self.constant) {
            ([], number) => Step::Number(number),
            ([(unknowns, 1)], 0) => match unknowns[..] {
                [Unknown::Symbol(symbol)] => Step::Symbol(symbol),
                [Unknown::Quotient(pair)] => Step::Quotient(pair.map(of)),
                [Unknown::Least(pair)] => Step::Least(pair.map(of)),
                [Unknown::Greatest(pair)] => Step::Greatest(pair.map(of)),
                [Unknown::Choice(three)] => Step::Choice(three.map(of)),
                _ => {
                    let (first, rest) = unknowns.split_at(1);
                    Step::Multiply([first, rest].map(|it| of(Size::new(vec![(it.into(), 1)], 0))))
                }
            },
            ([(unknowns, factor)], 0) => Step::Multiply(
                [Size::new(vec![(unknowns.clone(), 1)], 0), (*factor).into()].map(of),
            ),
            (terms, 0) => {
                let (first, rest) = terms.split_at(terms.len() / 2);
                Step::Add([first, rest].map(|it| of(Size::new(it.into(), 0))))
            }
            (_, constant) => Step::Add([Size { constant: 0, ..self }, constant.into()].map(of)),
        };
        let value = apply(step);
        known.insert(self, value);
        value
    }

    /// The same with a size in the place of each symbol. `known` is as for [`compute`](Self::compute).
    #[doc(hidden)]
    pub fn substituted(
        self,
        known: &mut HashMap<Size, Size>,
        of: &mut dyn FnMut(Symbol) -> Size,
    ) -> Size {
        self.compute(known, &mut |step| match step {
            Step::Number(number) => number.into(),
            Step::Symbol(symbol) => of(symbol),
            Step::Add([a, b]) => a + b,
            Step::Multiply([a, b]) => a * b,
            Step::Quotient([a, b]) => a / b,
            Step::Least([a, b]) => a.minimum(b),
            Step::Greatest([a, b]) => a.maximum(b),
            Step::Choice([test, a, b]) => test.choose(a, b),
        })
    }

    fn terms(self) -> &'static [Term] {
        self.sum.map_or(&[], |sum| &sum.terms)
    }

    fn bounds(self) -> [i128; 2] {
        self.sum.map_or([0; 2], |sum| sum.bounds).map(|it| it.saturating_add(self.constant.into()))
    }

    /// The terms must be in their canonical order, with no factor of 0.
    fn new(terms: Vec<Term>, constant: i64) -> Size {
        static SUMS: LazyLock<Mutex<HashMap<&[Term], &Sum>>> = LazyLock::new(Mutex::default);
        if terms.is_empty() {
            return Size { sum: None, constant };
        }
        let mut sums = SUMS.lock().unwrap_or_else(PoisonError::into_inner);
        let sum = sums.get(&terms[..]).copied().unwrap_or_else(|| {
            let mut hasher = DefaultHasher::new();
            terms.hash(&mut hasher);
            let sum = &*Box::leak(Box::new(Sum {
                bounds: bounds::of(&terms),
                key: hasher.finish(),
                terms,
            }));
            sums.insert(&sum.terms, sum);
            sum
        });
        Size { sum: Some(sum), constant }
    }

    /// An unknown that can have only one value is that number.
    fn of(unknown: Unknown) -> Size {
        let size = Size::new(vec![(vec![unknown], 1)], 0);
        if size.least() == size.most() { size.least().into() } else { size }
    }
}

fn interned(name: &str) -> &'static str {
    static NAMES: LazyLock<Mutex<HashSet<&str>>> = LazyLock::new(Mutex::default);
    let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
    names.get(name).copied().unwrap_or_else(|| {
        let kept = &*String::from(name).leak();
        names.insert(kept);
        kept
    })
}

impl From<Symbol> for Size {
    fn from(symbol: Symbol) -> Size {
        Size::of(Unknown::Symbol(symbol))
    }
}

macro_rules! from_integers {
    ($($type:ty),*) => {$(
        impl From<$type> for Size {
            fn from(number: $type) -> Size {
                Size { sum: None, constant: (number as i128).min(i64::MAX.into()) as i64 }
            }
        }
    )*};
}
from_integers!(i32, i64, isize, usize);

impl PartialEq<usize> for Size {
    fn eq(&self, number: &usize) -> bool {
        *self == Size::from(*number)
    }
}

#[cfg(test)]
mod tests;
