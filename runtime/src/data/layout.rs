//! The tree that a list of dotted names spells.

use std::{collections::HashMap, sync::Arc};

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
    /// Always a branch.
    pub fn new<'a>(leaves: impl Iterator<Item = (&'a str, usize)>) -> Result<Layout, String> {
        let mut root = Layout::Branch(Vec::new());
        // From a parent's number and a name, to the child's own number and its place among its siblings.
        let mut nodes = HashMap::<(usize, &str), (usize, usize)>::new();
        for (name, index) in leaves {
            let depth = name.split('.').count();
            if depth > MAX_DEPTH || name.split('.').any(str::is_empty) {
                return Err(format!(
                    "`{}` is not a usable name, which has 1 to {MAX_DEPTH} parts with a dot between each two",
                    Escaped(name)
                ));
            }
            let clash = || {
                let name = Escaped(name);
                format!("the name `{name}` is used twice, or for both an array and a group")
            };
            let (mut node, mut parent) = (&mut root, 0);
            for (level, part) in (1..).zip(name.split('.')) {
                let Layout::Branch(children) = node else { return Err(clash()) };
                let new = (nodes.len() + 1, children.len());
                let (number, at) = *nodes.entry((parent, part)).or_insert(new);
                match (at == children.len(), level == depth) {
                    (true, true) => children.push((part.into(), Layout::Leaf(index))),
                    (true, false) => children.push((part.into(), Layout::Branch(Vec::new()))),
                    (false, true) => return Err(clash()),
                    (false, false) => {}
                }
                (node, parent) = (&mut children[at].1, number);
            }
            if nodes.len() > MAX_NODES {
                return Err(format!("the names spell more than {MAX_NODES} arrays and groups"));
            }
        }
        Ok(root)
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
