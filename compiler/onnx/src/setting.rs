//! Reading attributes and constant inputs as the types that operators want.

use std::fmt;
use zmlc_runtime::Size;

use zmlc_runtime::{DType, Scalar};

use crate::{
    dtype::dtype,
    fault::{Fault, Result, ensure, fault, refuse},
    proto::Attribute,
};

/// Where a setting is found. Many moved from an attribute to an input in some opset.
#[derive(Clone, Copy)]
pub(crate) struct Key {
    pub attribute: Option<&'static str>,
    pub input: Option<usize>,
}

impl Key {
    pub fn blame(self, fault: Fault) -> Fault {
        fault!("{self}: {}", fault.message)
    }
}

impl From<&'static str> for Key {
    fn from(name: &'static str) -> Key {
        Key { attribute: Some(name), input: None }
    }
}

impl From<usize> for Key {
    fn from(index: usize) -> Key {
        Key { attribute: None, input: Some(index) }
    }
}

impl From<(&'static str, usize)> for Key {
    fn from((name, index): (&'static str, usize)) -> Key {
        Key { attribute: Some(name), input: Some(index) }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.attribute {
            Some(name) => write!(f, "`{name}`"),
            None => write!(f, "input {}", self.input.unwrap_or_default()),
        }
    }
}

/// The most elements in an input that is read as a setting.
pub(crate) const MAX_ITEMS: usize = 1 << 20;

#[derive(Clone, Copy)]
pub(crate) enum Item<'m> {
    Number(Scalar),
    Text(&'m str),
    /// An integer that differs from call to call.
    Size(Size),
}

pub(crate) fn items(attribute: &Attribute) -> Result<Vec<Item<'_>>> {
    let Attribute { float, int, text, floats, ints, texts, kind, .. } = attribute;
    // Writers of proto3 leave out a value that is zero or empty, so only its kind says that it is there.
    let float = float.or((*kind == 1).then_some(0.0)).into_iter().chain(floats.iter().copied());
    let int = int.or((*kind == 2).then_some(0)).into_iter().chain(ints.iter().copied());
    let text = text.as_deref().or((*kind == 3).then_some(&[][..]));
    let texts = text.into_iter().chain(texts.iter().map(|text| &text[..]));
    let numbers = float.map(Scalar::from).chain(int.map(Scalar::from));
    let texts = texts.map(|text| str::from_utf8(text).map(Item::Text).map_err(Fault::new));
    numbers.map(|number| Ok(Item::Number(number))).chain(texts).collect()
}

/// A type that an attribute or a constant input can be read as.
pub(crate) trait Setting<'m>: Sized {
    /// Whether it may differ from call to call.
    const VARIES: bool = false;

    fn read(items: &[Item<'m>]) -> Result<Self>;
}

fn only<'m>(items: &[Item<'m>]) -> Result<Item<'m>> {
    match items {
        &[item] => Ok(item),
        _ => refuse!("it must be one value, not {}", items.len()),
    }
}

impl<'m> Setting<'m> for Scalar {
    fn read(items: &[Item<'m>]) -> Result<Scalar> {
        match only(items)? {
            Item::Number(number) => Ok(number),
            _ => refuse!("it must be a number, not text"),
        }
    }
}

impl<'m> Setting<'m> for &'m str {
    fn read(items: &[Item<'m>]) -> Result<&'m str> {
        match only(items)? {
            Item::Text(text) => Ok(text),
            _ => refuse!("it must be text, not a number"),
        }
    }
}

impl<'m> Setting<'m> for f64 {
    fn read(items: &[Item<'m>]) -> Result<f64> {
        Scalar::read(items).map(Scalar::to_f64)
    }
}

impl<'m> Setting<'m> for bool {
    fn read(items: &[Item<'m>]) -> Result<bool> {
        Ok(f64::read(items)? != 0.0)
    }
}

impl<'m> Setting<'m> for i64 {
    fn read(items: &[Item<'m>]) -> Result<i64> {
        match Scalar::read(items)? {
            Scalar::Int(value) => Ok(value.min(i64::MAX.into()) as i64),
            other => refuse!("it must be an integer, not {other}"),
        }
    }
}

/// A count. It is small enough that two can be multiplied.
impl<'m> Setting<'m> for usize {
    fn read(items: &[Item<'m>]) -> Result<usize> {
        let value = i64::read(items)?;
        ensure!((0..1 << 31).contains(&value), "it must be at least 0 and below 2^31, not {value}");
        Ok(value as usize)
    }
}

impl<'m> Setting<'m> for Size {
    const VARIES: bool = true;

    fn read(items: &[Item<'m>]) -> Result<Size> {
        match only(items)? {
            Item::Size(size) => Ok(size),
            // Exporters write the ends of i64 for "no end", and sums with those must not overflow.
            _ => Ok(i64::read(items)?.clamp(-1 << 60, 1 << 60).into()),
        }
    }
}

impl<'m> Setting<'m> for DType {
    fn read(items: &[Item<'m>]) -> Result<DType> {
        dtype(i64::read(items)?)
    }
}

impl<'m, T: Setting<'m>> Setting<'m> for Vec<T> {
    const VARIES: bool = T::VARIES;

    fn read(items: &[Item<'m>]) -> Result<Vec<T>> {
        items.chunks(1).map(T::read).collect()
    }
}
