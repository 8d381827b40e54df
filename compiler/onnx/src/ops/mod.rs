//! The operators. Each file has a table of those that it translates into the compiler's ops.

mod activation;
mod attention;
mod branch;
mod carrier;
mod cast;
mod conv;
mod create;
mod elementwise;
mod index;
mod integer;
mod layout;
mod linear_attention;
mod loops;
mod loss;
mod microsoft;
mod ml;
mod ngrams;
mod norm;
mod packing;
mod pool;
mod product;
mod quantize;
mod random;
mod recurrent;
mod reduce;
mod regions;
mod resize;
mod sample;
mod selection;
mod sequence;
mod signal;
mod sizes;
mod slice;
mod sliding;
mod width;

use std::{collections::HashMap, sync::LazyLock};

use zmlc_compiler::Tensor;

pub(crate) use self::random::Noise;
use crate::{call::Call, fault::Result, value::Value};

pub(crate) const NEWEST_OPSET: i64 = 29;
pub(crate) const MICROSOFT: &str = "com.microsoft";
pub(crate) const ML: &str = "ai.onnx.ml";

const STANDARD: &[&[Operator]] = &[
    activation::OPERATORS,
    attention::OPERATORS,
    branch::OPERATORS,
    cast::OPERATORS,
    conv::OPERATORS,
    create::OPERATORS,
    elementwise::OPERATORS,
    index::OPERATORS,
    integer::OPERATORS,
    layout::OPERATORS,
    linear_attention::OPERATORS,
    loops::OPERATORS,
    loss::OPERATORS,
    ngrams::OPERATORS,
    norm::OPERATORS,
    packing::OPERATORS,
    pool::OPERATORS,
    product::OPERATORS,
    quantize::OPERATORS,
    random::OPERATORS,
    recurrent::OPERATORS,
    reduce::OPERATORS,
    regions::OPERATORS,
    resize::OPERATORS,
    sample::OPERATORS,
    selection::OPERATORS,
    sequence::OPERATORS,
    signal::OPERATORS,
    slice::OPERATORS,
];

/// The standard's other operators, by what keeps them out.
const MISSING: [(&str, &str); 3] = [
    ("it takes an encoded file", "ImageDecoder"),
    ("it takes maps", "CastMap DictVectorizer"),
    ("it takes strings", "CategoryMapper RegexFullMatch StringConcat StringNormalizer StringSplit"),
];

pub(crate) struct Operator {
    name: &'static str,
    /// All that it understands, or that cannot change its results, separated by spaces.
    attributes: &'static str,
    translate: Translate,
}

enum Translate {
    One(fn(&Call<'_, '_>) -> Result<Tensor>),
    Many(fn(&Call<'_, '_>) -> Result<Vec<Tensor>>),
    Values(fn(&Call<'_, '_>) -> Result<Vec<Value>>),
}

/// An operator with one output.
const fn one(
    name: &'static str,
    attributes: &'static str,
    f: fn(&Call<'_, '_>) -> Result<Tensor>,
) -> Operator {
    Operator { name, attributes, translate: Translate::One(f) }
}

/// One with several. It may leave out the last ones if the node does not want them.
const fn many(
    name: &'static str,
    attributes: &'static str,
    f: fn(&Call<'_, '_>) -> Result<Vec<Tensor>>,
) -> Operator {
    Operator { name, attributes, translate: Translate::Many(f) }
}

/// One whose outputs may be sequences, or are known without tracing.
const fn values(
    name: &'static str,
    attributes: &'static str,
    f: fn(&Call<'_, '_>) -> Result<Vec<Value>>,
) -> Operator {
    Operator { name, attributes, translate: Translate::Values(f) }
}

impl Operator {
    pub fn takes(&self, attribute: &str) -> bool {
        // Tools keep notes of their own in attributes that start with an underscore.
        attribute.starts_with('_') || self.attributes.split(' ').any(|known| known == attribute)
    }

    pub fn apply(&self, call: Call<'_, '_>) -> Result<Vec<Value>> {
        match self.translate {
            Translate::One(f) => width::translate(call, |call| Ok(vec![f(call)?])),
            Translate::Many(f) => width::translate(call, f),
            Translate::Values(f) => f(&call),
        }
    }
}

fn all() -> impl Iterator<Item = ([&'static str; 2], &'static Operator)> {
    let named = |domain, tables: &'static [&[Operator]]| {
        tables.iter().copied().flatten().map(move |operator| ([domain, operator.name], operator))
    };
    named("", STANDARD).chain(named(MICROSOFT, microsoft::TABLES)).chain(named(ML, ml::TABLES))
}

pub(crate) fn find<'a>(domain: &'a str, name: &'a str) -> Option<&'a Operator> {
    static TABLE: LazyLock<HashMap<[&str; 2], &Operator>> = LazyLock::new(|| all().collect());
    let table: &HashMap<[&'a str; 2], &'a Operator> = &TABLE;
    table.get(&[domain, name]).copied()
}

pub(crate) fn why_missing(name: &str) -> Option<&'static str> {
    MISSING.iter().find(|(_, names)| names.split(' ').any(|it| it == name)).map(|missing| missing.0)
}

#[test]
fn the_manual_lists_every_operator_once() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/onnx-operators.md");
    let manual = std::fs::read_to_string(path).unwrap();
    let listed = |heading: &str| {
        let section = manual.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
        let cells = section.lines().filter_map(|line| line.split('|').nth(2)).skip(2);
        let mut names: Vec<&str> = cells.flat_map(|cell| cell.trim().split(", ")).collect();
        names.sort_unstable();
        names
    };
    let sorted = |mut names: Vec<&'static str>| {
        names.sort_unstable();
        names
    };
    for (heading, domain) in [("The default domain", ""), (MICROSOFT, MICROSOFT), (ML, ML)] {
        let names = all().filter(|(key, _)| key[0] == domain).map(|(key, _)| key[1]);
        assert_eq!(listed(heading), sorted(names.collect()));
    }
    assert_eq!(listed("Refused"), sorted(MISSING.iter().flat_map(|it| it.1.split(' ')).collect()));
}
