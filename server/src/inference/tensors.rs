//! Arrays as the protocol's JSON. That has no NaN or infinity, so they are the strings `NaN`, `Infinity` and `-Infinity`.

use std::fmt;

use serde::{
    Serialize, Serializer,
    de::{self, DeserializeSeed, Deserializer, SeqAccess, Visitor},
};
use zmlc_runtime::{Array, DType, Shape, shapes::Scalar};

/// The protocol's name for a dtype.
pub(super) fn name_of(dtype: DType) -> Option<&'static str> {
    Some(match dtype {
        DType::Bool => "BOOL",
        DType::U8 => "UINT8",
        DType::U16 => "UINT16",
        DType::U32 => "UINT32",
        DType::U64 => "UINT64",
        DType::I8 => "INT8",
        DType::I16 => "INT16",
        DType::I32 => "INT32",
        DType::I64 => "INT64",
        DType::F16 => "FP16",
        DType::BF16 => "BF16",
        DType::F32 => "FP32",
        DType::F64 => "FP64",
        _ => return None,
    })
}

/// Reads values in row-major order, flat or nested.
pub(super) fn from_json(shape: Shape, json: &str) -> Result<Array, String> {
    let mut bytes = Vec::new();
    let reader = Reader { dtype: shape.dtype(), bytes: &mut bytes };
    reader
        .deserialize(&mut serde_json::Deserializer::from_str(json))
        .map_err(|error| error.to_string())?;
    match bytes.len() / shape.dtype().size() {
        count if count == shape.len() => {
            Array::from_bytes(shape, bytes).map_err(|error| error.to_string())
        }
        count => Err(format!("{shape} has {} values, but `data` has {count}", shape.len())),
    }
}

struct Reader<'a> {
    dtype: DType,
    bytes: &'a mut Vec<u8>,
}

impl Reader<'_> {
    fn push<E: de::Error>(self, value: impl Into<Scalar>) -> Result<(), E> {
        let start = self.bytes.len();
        self.bytes.resize(start + self.dtype.size(), 0);
        value.into().encode(self.dtype, &mut self.bytes[start..]).map_err(E::custom)
    }
}

impl<'de> DeserializeSeed<'de> for Reader<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<(), D::Error> {
        from.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Reader<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} values", self.dtype)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(Reader { dtype: self.dtype, bytes: self.bytes })?.is_some() {}
        Ok(())
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<(), E> {
        self.push(value)
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<(), E> {
        self.push(value)
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<(), E> {
        self.push(value)
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<(), E> {
        self.push(value)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        match text.parse::<f64>() {
            Ok(value) if !value.is_finite() => self.push(value),
            _ => Err(E::invalid_type(de::Unexpected::Str(text), &self)),
        }
    }
}

/// An array's values, flat.
pub(super) struct Numbers<'a>(pub &'a Array);

struct Number(Scalar, DType);

impl Serialize for Numbers<'_> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(self.0.scalars().map(|value| Number(value, self.0.dtype())))
    }
}

impl Serialize for Number {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match (self.0, self.0.to_f64()) {
            (Scalar::Bool(value), _) => to.serialize_bool(value),
            (Scalar::Int(value), _) => to.serialize_i128(value),
            (_, value) if value.is_nan() => to.serialize_str("NaN"),
            (_, f64::INFINITY) => to.serialize_str("Infinity"),
            (_, f64::NEG_INFINITY) => to.serialize_str("-Infinity"),
            (_, value) if self.1 == DType::F64 => to.serialize_f64(value),
            (_, value) => to.serialize_f32(value as f32),
        }
    }
}

#[test]
fn values_survive_json_or_are_refused() {
    use zmlc_runtime::shape;
    let again = |shape, json| {
        from_json(shape, json).map(|it| serde_json::to_string(&Numbers(&it)).unwrap())
    };
    assert_eq!(
        again(shape![2, 2; f32], r#"[[0.1, "NaN"], ["-Infinity", 2]]"#).unwrap(),
        r#"[0.1,"NaN","-Infinity",2.0]"#
    );
    assert_eq!(again(shape![1; u64], "[18446744073709551615]").unwrap(), "[18446744073709551615]");
    assert_eq!(again(shape![2; bool], "[true, false]").unwrap(), "[true,false]");
    for json in ["[256]", "[1.5]", "[-1]", "[\"1\"]", "[null]", "[1, 2]", "[]"] {
        assert!(again(shape![1; u8], json).is_err(), "{json}");
    }
}
