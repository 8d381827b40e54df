//! The tree that a list of dotted names spells.

use std::sync::Arc;

use zmlc_shape::Escaped;

const MAX_DEPTH: usize = 64;

/// Children keep the order in which they first appear.
#[derive(Debug)]
pub(crate) enum Layout {
    Leaf(usize),
    Branch(Vec<(Arc<str>, Layout)>),
}

impl Layout {
    /// Always a branch.
    pub fn new<'a>(leaves: impl Iterator<Item = (&'a str, usize)>) -> Result<Layout, String> {
        let mut root = Layout::Branch(Vec::new());
        for (name, index) in leaves {
            if name.split('.').count() > MAX_DEPTH || name.split('.').any(str::is_empty) {
                return Err(format!("`{}` is not a usable name", Escaped(name)));
            }
            if !root.insert(name, index) {
                return Err(format!(
                    "the name `{}` is used twice, or for both an array and a group",
                    Escaped(name)
                ));
            }
        }
        Ok(root)
    }

    fn insert(&mut self, path: &str, index: usize) -> bool {
        let Layout::Branch(children) = self else { return false };
        let (head, rest) =
            path.split_once('.').map_or((path, None), |(head, rest)| (head, Some(rest)));
        match (children.iter().rposition(|(name, _)| **name == *head), rest) {
            (Some(_), None) => false,
            (Some(at), Some(rest)) => children[at].1.insert(rest, index),
            (None, None) => {
                children.push((head.into(), Layout::Leaf(index)));
                true
            }
            (None, Some(_)) => {
                children.push((head.into(), Layout::Branch(Vec::new())));
                self.insert(path, index)
            }
        }
    }

    pub fn children(&self) -> &[(Arc<str>, Layout)] {
        match self {
            Layout::Leaf(_) => &[],
            Layout::Branch(children) => children,
        }
    }

    pub fn get(&self, path: &str) -> Option<&Layout> {
        path.split('.').try_fold(self, |node, head| {
            node.children().iter().find(|(name, _)| **name == *head).map(|(_, child)| child)
        })
    }
}

/// Whether a name only numbers its place, as the fields of tuples and vectors do.
pub(crate) fn is_positional(name: &str) -> bool {
    let number = name.strip_prefix("arg").or_else(|| name.strip_prefix("result")).unwrap_or(name);
    !number.is_empty() && number.bytes().all(|byte| byte.is_ascii_digit())
}
