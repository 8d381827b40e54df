//! The sizes that an entry is built for.

use std::{collections::BTreeMap, ops::RangeInclusive};

use zmlc_shape::Escaped;

use super::manifest::MAX_ITEMS;
use crate::{Error, Result, Size};

/// Sizes for named dimensions, as `--dim` gives them. A dimension has a range, or else a list of sizes.
/// An entry has a program for each combination of the listed sizes.
///
/// ```
/// let mut dims = zmlc_runtime::artifact::Dims::parse(["batch=1,8"])?;
/// dims.insert("length", [128, 32])?;
/// let buckets: Vec<_> = dims.combinations().map(|it| (it["batch"], it["length"])).collect();
/// assert_eq!(buckets, [(1, 32), (1, 128), (8, 32), (8, 128)]);
/// # Ok::<(), zmlc_runtime::Error>(())
/// ```
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Dims(BTreeMap<String, Vec<usize>>, BTreeMap<String, RangeInclusive<usize>>);

impl Dims {
    /// The most combinations, which is the most buckets that an entry may have: 4,096.
    pub const MAX_COMBINATIONS: usize = MAX_ITEMS;

    /// Reads items of the form `NAME=LOW..HIGH` or `NAME=N[,N...]`. A name is all that comes before the last `=`.
    pub fn parse(items: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Dims> {
        let mut dims = Dims::default();
        for item in items {
            let item = item.as_ref();
            let invalid = |problem: String| {
                let item = Escaped(item);
                Error::Dims(format!(
                    "`{item}` is not of the form NAME=LOW..HIGH or NAME=N[,N...]: {problem}"
                ))
            };
            let (name, sizes) =
                item.rsplit_once('=').ok_or_else(|| invalid("it has no `=`".into()))?;
            let size = |text: &str| {
                text.trim()
                    .parse()
                    .map_err(|_| invalid(format!("`{}` is not a size", Escaped(text))))
            };
            if name.contains('=') && name.contains(',') {
                return Err(invalid("give each dimension on its own".into()));
            }
            match sizes.split_once("..") {
                Some((low, high)) => dims.insert_range(name, size(low)?..=size(high)?)?,
                None => {
                    dims.insert(name, sizes.split(',').map(size).collect::<Result<Vec<usize>>>()?)?
                }
            };
        }
        Ok(dims)
    }

    /// Adds a dimension. Its sizes are sorted, and one that is repeated counts once.
    pub fn insert(
        &mut self,
        name: impl Into<String>,
        sizes: impl IntoIterator<Item = usize>,
    ) -> Result<&mut Self> {
        let (name, mut sizes): (String, Vec<usize>) = (name.into(), sizes.into_iter().collect());
        sizes.sort_unstable();
        sizes.dedup();
        let count = self.count().saturating_mul(sizes.len());
        let problem = if name.is_empty() {
            return Err(Error::Dims("a dimension needs a name".into()));
        } else if self.contains(&name) {
            "is given twice\n  help: list all its sizes at once, with commas".to_owned()
        } else if sizes.is_empty() {
            "has no size".to_owned()
        } else if count > Self::MAX_COMBINATIONS {
            format!(
                "makes {count} combinations of sizes, and an entry may have {MAX_ITEMS} buckets"
            )
        } else {
            self.0.insert(name, sizes);
            return Ok(self);
        };
        Err(Error::Dims(format!("dimension `{}` {problem}", Escaped(&name))))
    }

    /// Adds a dimension that takes every size from the first to the last, which must be below 2^31.
    pub fn insert_range(
        &mut self,
        name: impl Into<String>,
        sizes: RangeInclusive<usize>,
    ) -> Result<&mut Self> {
        let (name, (low, high)) = (name.into(), sizes.clone().into_inner());
        if low > high || high >= 1 << 31 {
            let problem = if low > high { "which is empty" } else { "and may reach only 2^31 - 1" };
            return Err(Error::Dims(format!(
                "dimension `{}` has the range {low}..{high}, {problem}",
                Escaped(&name)
            )));
        }
        self.insert(name.clone(), [low])?;
        if low < high {
            self.0.remove(&name);
            self.1.insert(name, sizes);
        }
        Ok(self)
    }

    /// Whether it has a dimension of this name, of either kind.
    pub fn contains(&self, name: &str) -> bool {
        self.0.contains_key(name) || self.1.contains_key(name)
    }

    /// Each dimension that has a range, sorted by name, with the size that stands for it in a shape.
    pub fn ranges(&self) -> impl ExactSizeIterator<Item = (&str, Size)> {
        self.1.iter().map(|(name, sizes)| (name.as_str(), Size::range(name, sizes.clone())))
    }

    /// The listed sizes of a dimension, ascending.
    pub fn get(&self, name: &str) -> Option<&[usize]> {
        self.0.get(name).map(Vec::as_slice)
    }

    /// Each name with its listed sizes, sorted by name.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &[usize])> {
        self.0.iter().map(|(name, sizes)| (name.as_str(), sizes.as_slice()))
    }

    /// Every way to pick one of the listed sizes for each name, smallest first. With no name there is one, which is empty.
    pub fn combinations(&self) -> impl ExactSizeIterator<Item = BTreeMap<&str, usize>> {
        (0..self.count()).map(|mut rest| {
            let mut combination = BTreeMap::new();
            for (name, sizes) in self.0.iter().rev() {
                combination.insert(name.as_str(), sizes[rest % sizes.len()]);
                rest /= sizes.len();
            }
            combination
        })
    }

    fn count(&self) -> usize {
        self.0.values().map(Vec::len).product()
    }
}

#[test]
fn any_name_is_read_and_mistakes_are_named() {
    let dims = Dims::parse(["input.1:0=8, 1,8", "a=b=2"]).unwrap();
    assert!(dims.iter().eq([("a=b", &[2][..]), ("input.1:0", &[1, 8])]));
    assert_eq!(Dims::default().combinations().len(), 1);
    let many: Vec<String> = (0..13).map(|at| format!("d{at}=1,2")).collect();
    assert_eq!(Dims::parse(&many[..12]).unwrap().combinations().len(), 4096);
    assert!(Dims::parse(&many).unwrap_err().to_string().contains("8192 combinations"));
    for (items, cause) in [
        (&["n"][..], "no `=`"),
        (&["n="], "`` is not a size"),
        (&["n=-1"], "`-1` is not a size"),
        (&["=1"], "needs a name"),
        (&["a=1,b=2"], "each dimension on its own"),
        (&["n=1", "n=2"], "given twice"),
        (&["n=1..4", "n=2"], "given twice"),
        (&["n=4..1"], "which is empty"),
        (&["n=1.."], "`` is not a size"),
    ] {
        let message = Dims::parse(items).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}
