//! Refusing a JSON schema that llguidance could not compile in bounded memory and time, or would round.
//!
//! It follows `$ref`s by recursion, and copies a schema wherever it must be merged with another.

use std::collections::HashMap;

use serde_json::{Map, Value};

use crate::nesting::Extent;

/// The most schemas within each other, counting those that a `$ref` leads to.
const DEEPEST: usize = 1500;
/// The most parts, counting each copy.
const MOST_PARTS: usize = 500_000;
/// The bytes of a string that count as a part.
const PART: usize = 256;

/// The parts that a byte of a regular expression counts as.
const PATTERN: usize = 4;

/// The keywords whose values are schemas, or lists of them, for a value's items or properties.
const INNER: [&str; 4] = ["items", "prefixItems", "additionalItems", "additionalProperties"];
/// Those with such a schema under each key.
const NAMED: [&str; 2] = ["properties", "patternProperties"];
/// Those that are merged with their siblings.
const APPLICATORS: [&str; 6] = ["$ref", "allOf", "anyOf", "oneOf", "enum", "const"];
/// Those that constrain nothing.
const ANNOTATIONS: [&str; 10] = [
    "$comment",
    "$defs",
    "$id",
    "$schema",
    "default",
    "definitions",
    "description",
    "discriminator",
    "examples",
    "title",
];

/// The stack that compiling a schema can need, in whatever order its `$ref`s are followed.
pub(crate) fn stack_for(schema: &Extent) -> usize {
    // llguidance gives up after 50,000 schemas. It also recurses once for each property of an object.
    schema.reference_depths.min(50_000) * (32 << 10) + schema.values.min(MOST_PARTS) * (2 << 10)
}

/// Says why one of these is refused, or all together are. What is malformed is left for llguidance to name.
pub(crate) fn check(schemas: &[Value]) -> Result<(), String> {
    let check = |parts, root| {
        let mut walk = Walk { root, targets: HashMap::new(), parts };
        let size = walk.measure(root, 0, false)?;
        walk.spend(size.parts).map(|()| walk.parts)
    };
    schemas.iter().try_fold(0, check).map(drop)
}

#[derive(Clone, Copy)]
struct Size {
    depth: usize,
    parts: usize,
    /// The alternatives, each of which gets a copy of what it is merged with.
    branches: usize,
    /// The most properties that one of those names, and whether any limits their number.
    names: usize,
    counts_names: bool,
}

impl Size {
    const LEAF: Size = Size { depth: 0, parts: 1, branches: 1, names: 0, counts_names: false };

    fn or(self, other: Size) -> Size {
        Size {
            depth: self.depth.max(other.depth),
            parts: self.parts.saturating_add(other.parts),
            branches: self.branches.saturating_add(other.branches),
            names: self.names.max(other.names),
            counts_names: self.counts_names || other.counts_names,
        }
    }

    fn and(self, other: Size) -> Size {
        let copies = |a: Size, b: Size| a.parts.saturating_mul(b.branches);
        Size {
            parts: copies(self, other).saturating_add(copies(other, self)),
            branches: self.branches.saturating_mul(other.branches),
            names: self.names.saturating_add(other.names),
            ..self.or(other)
        }
    }
}

struct Walk<'a> {
    root: &'a Value,
    /// The size of what each `$ref` leads to, which is a leaf while that is being measured.
    targets: HashMap<&'a str, Size>,
    /// Those of the targets, and of the grammars for objects.
    parts: usize,
}

impl<'a> Walk<'a> {
    fn spend(&mut self, parts: usize) -> Result<(), String> {
        self.parts = self.parts.saturating_add(parts);
        match self.parts <= MOST_PARTS {
            true => Ok(()),
            false => Err(format!("it is too large: it would expand to over {MOST_PARTS} parts")),
        }
    }

    /// `is_merged` says whether a schema around this one is merged with another, so that this one may be too.
    fn measure(
        &mut self,
        schema: &'a Value,
        level: usize,
        is_merged: bool,
    ) -> Result<Size, String> {
        check_depth(level)?;
        let Some(fields) = schema.as_object() else { return Ok(Size::LEAF) };
        let constraints = || fields.iter().filter(|it| !ANNOTATIONS.contains(&it.0.as_str()));
        let merges = APPLICATORS.iter().any(|&key| fields.contains_key(key))
            && (constraints().count() > 1 || items(fields.get("allOf")).len() > 1);
        let (level, is_merged) = (level + 1, is_merged || merges);
        let (mut own, mut applied) = (own_size(fields), Vec::new());
        let mut inner = Vec::new();
        for (key, value) in constraints() {
            match (key.as_str(), value) {
                ("$ref", Value::String(target)) => {
                    let size = self.follow(target, level)?;
                    applied.push(if is_merged {
                        size
                    } else {
                        Size { depth: size.depth, ..Size::LEAF }
                    });
                }
                ("allOf" | "anyOf" | "oneOf", Value::Array(all)) => {
                    let sizes = all.iter().map(|it| self.measure(it, level, is_merged));
                    let sizes = sizes.collect::<Result<Vec<_>, _>>()?.into_iter();
                    applied.extend(sizes.reduce(if key == "allOf" { Size::and } else { Size::or }));
                }
                ("enum", Value::Array(all)) => {
                    let parts = constant(value)?;
                    applied.push(Size { parts, branches: all.len(), ..Size::LEAF });
                }
                ("const", _) => applied.push(Size { parts: constant(value)?, ..Size::LEAF }),
                (key, Value::Object(named)) if NAMED.contains(&key) => {
                    own.parts += named.keys().map(|name| name.len() / PART).sum::<usize>();
                    inner.extend(named.values());
                }
                (key, Value::Array(all)) if INNER.contains(&key) => inner.extend(all),
                (key, _) if INNER.contains(&key) => inner.push(value),
                ("required", _) => own.parts += constant(value)?,
                ("pattern", Value::String(pattern)) => {
                    own.parts += pattern.len() / PART;
                    self.spend(pattern.len() * PATTERN)?;
                }
                _ => {}
            }
        }
        // A pattern's schema is merged with that of each property that it matches.
        let patterns = fields.get("patternProperties").and_then(Value::as_object);
        let has_patterns = patterns.is_some() && own.names > 0;
        // Each is also compared with every other, and with every name.
        let bytes: usize = patterns.into_iter().flat_map(Map::keys).map(|it| it.len() + 1).sum();
        self.spend(bytes * (PATTERN + patterns.map_or(0, Map::len) + own.names / 16))?;
        for schema in inner {
            let size = self.measure(schema, level, is_merged || has_patterns)?;
            (own.depth, own.parts) =
                (own.depth.max(size.depth), own.parts.saturating_add(size.parts));
        }
        // The schema is compiled once for each type that it lists.
        let types = items(fields.get("type"));
        let repeats =
            ["array", "object", "string"].map(|name| types.iter().filter(|it| *it == name).count());
        own.parts = own.parts.saturating_mul(repeats.into_iter().fold(1, usize::max));
        let size = applied.into_iter().fold(own, Size::and);
        if merges || own.names > 0 {
            // An object's grammar takes a time that grows with the square of its properties, and a size too if they are counted.
            let pairs = size.names.saturating_mul(size.names);
            self.spend(if size.counts_names { pairs } else { pairs / 256 })?;
        }
        Ok(Size { depth: size.depth + 1, ..size })
    }

    fn follow(&mut self, target: &'a str, level: usize) -> Result<Size, String> {
        if let Some(&size) = self.targets.get(target) {
            return check_depth(level + size.depth).map(|()| size);
        }
        // As llguidance reads a pointer, which is without its escapes.
        let step = |within: &'a Value, name: &str| match within {
            Value::Array(items) => items.get(name.parse::<usize>().ok()?),
            _ => within.get(name),
        };
        let found = match target {
            "#" | "#/" => Some(self.root),
            _ => {
                target.strip_prefix("#/").and_then(|path| path.split('/').try_fold(self.root, step))
            }
        };
        self.targets.insert(target, Size::LEAF);
        let size = found.map_or(Ok(Size::LEAF), |schema| self.measure(schema, level, false))?;
        self.targets.insert(target, size);
        self.spend(size.parts).map(|()| size)
    }
}

fn check_depth(level: usize) -> Result<(), String> {
    match level <= DEEPEST {
        true => Ok(()),
        false => Err(format!("it is nested more than {DEEPEST} deep, counting each `$ref`")),
    }
}

fn items(list: Option<&Value>) -> &[Value] {
    list.and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

/// That of a schema without the ones within it.
fn own_size(fields: &Map<String, Value>) -> Size {
    let properties = fields.get("properties").and_then(Value::as_object);
    let is_listed = |name: &str| properties.is_some_and(|all| all.contains_key(name));
    let others =
        items(fields.get("required")).iter().filter(|it| !it.as_str().is_some_and(is_listed));
    Size {
        names: properties.map_or(0, Map::len) + others.count(),
        counts_names: ["minProperties", "maxProperties"].iter().any(|&it| fields.contains_key(it)),
        ..Size::LEAF
    }
}

/// The parts of a value that must be written as it is.
fn constant(value: &Value) -> Result<usize, String> {
    Ok(1 + match value {
        Value::Array(items) => items.iter().map(constant).sum::<Result<_, _>>()?,
        Value::Object(fields) => {
            let values: usize = fields.values().map(constant).sum::<Result<_, _>>()?;
            values + fields.len().pow(2) / 256
        }
        Value::String(text) => text.len() / PART,
        Value::Number(number) if number.as_f64().is_some_and(|it| it.abs() >= 2f64.powi(53)) => {
            return Err(format!(
                "a constant such as {number} has too many digits to be kept exactly"
            ));
        }
        _ => 0,
    })
}
