//! MLIR's attributes as plain data.

use zmlc_runtime::Array;

pub(super) enum Attribute {
    Bool(bool),
    I32(i32),
    I64(i64),
    I64s(Vec<i64>),
    Dense(Array),
    U64(u64),
    /// The bits of an `f64`.
    F64(u64),
    Text(String),
    List(Vec<Attribute>),
    Dictionary(Vec<(String, Attribute)>),
    /// An attribute of the StableHLO dialect, which this MLIR can only parse from text.
    /// It never holds a name that came from a user or a file, unless the plugin's MLIR printed it.
    Dialect(String),
}

impl Attribute {
    pub fn sizes(values: impl IntoIterator<Item = usize>) -> Attribute {
        Attribute::I64s(values.into_iter().map(|value| value as i64).collect())
    }

    pub fn index(value: usize) -> Attribute {
        Attribute::I64(value as i64)
    }

    /// A case of one of StableHLO's enums, such as `#stablehlo<comparison_direction LT>`.
    pub fn case(enumeration: &str, case: &str) -> Attribute {
        Attribute::Dialect(format!("#stablehlo<{enumeration} {case}>"))
    }
}
