//! The tree that a list of dotted names spells.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use zmlc_shape::Escaped;

const MAX_DEPTH: usize = 64;
/// Arrays and groups together.
const MAX_NODES: usize = 1 << 18;

/// Children keep the order in which they first appear.
#[derive(Debug)]
pub(crate) enum Layout {
    Leaf(usize),
    Branch(Vec<(Arc<str>, Layout)>),
}

impl Layout {
    /// Always a branch. Names that spell no tree, as `a` and `a.b` do not, are all its own children.
    pub fn new<'a>(leaves: impl Iterator<Item = (&'a str, usize)>) -> Result<Layout, String> {
        let (leaves, mut seen): (Vec<(&str, usize)>, _) = (leaves.collect(), HashSet::new());
        for &(name, _) in &leaves {
            if name.is_empty() || name.split('.').count() > MAX_DEPTH {
                return Err(format!(
                    "`{}` is not a usable name, which has 1 to {MAX_DEPTH} parts with a dot between each two",
                    Escaped(name)
                ));
            } else if !seen.insert(name) {
                return Err(format!("the name `{}` is used twice", Escaped(name)));
            }
            check_count(seen.len())?;
        }
        let flat = || leaves.iter().map(|&(name, index)| (name.into(), Layout::Leaf(index)));
        Ok(Self::tree(&leaves)?.unwrap_or_else(|| Layout::Branch(flat().collect())))
    }

    fn tree(leaves: &[(&str, usize)]) -> Result<Option<Layout>, String> {
        let mut root = Layout::Branch(Vec::new());
        // From a parent's number and a name, to the child's own number and its place among its siblings.
        let mut nodes = HashMap::<(usize, &str), (usize, usize)>::new();
        for &(name, index) in leaves {
            let depth = name.split('.').count();
            let (mut node, mut parent) = (&mut root, 0);
            for (level, part) in (1..).zip(name.split('.')) {
                let (Layout::Branch(children), false) = (node, part.is_empty()) else {
                    return Ok(None);
                };
                let new = (nodes.len() + 1, children.len());
                let (number, at) = *nodes.entry((parent, part)).or_insert(new);
                match (at == children.len(), level == depth) {
                    (true, true) => children.push((part.into(), Layout::Leaf(index))),
                    (true, false) => children.push((part.into(), Layout::Branch(Vec::new()))),
                    (false, true) => return Ok(None),
                    (false, false) => {}
                }
                (node, parent) = (&mut children[at].1, number);
            }
            check_count(nodes.len())?;
        }
        Ok(Some(root))
    }

    pub fn children(&self) -> &[(Arc<str>, Layout)] {
        match self {
            Layout::Leaf(_) => &[],
            Layout::Branch(children) => children,
        }
    }

    fn child(&self, name: &str) -> Option<&Layout> {
        self.children().iter().find(|(known, _)| **known == *name).map(|(_, child)| child)
    }

    pub fn get(&self, path: &str) -> Option<&Layout> {
        self.child(path).or_else(|| path.split('.').try_fold(self, Layout::child))
    }
}

fn check_count(nodes: usize) -> Result<(), String> {
    match nodes {
        ..=MAX_NODES => Ok(()),
        _ => Err(format!("the names spell more than {MAX_NODES} arrays and groups")),
    }
}

/// Whether a name only numbers its place, as the fields of tuples and vectors do.
pub(crate) fn is_positional(name: &str) -> bool {
    let number = name.strip_prefix("arg").or_else(|| name.strip_prefix("result")).unwrap_or(name);
    !number.is_empty() && number.bytes().all(|byte| byte.is_ascii_digit())
}
