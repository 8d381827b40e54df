//! Which tokens a shared cache holds, and which sequence uses what.
//!
//! Blocks of a page's length form a tree, in which a path from the root spells a sequence. A block has at most one unit
//! of each pool: a page with its keys and values, or a slot with the recurrent state at its end. A full block may have
//! many users. A unit that has none keeps its content, until it is the longest unused and another is needed.

use std::{collections::VecDeque, ops::Range};

use super::{
    Reuse, Scope, Text, common,
    pool::{EXPENDABLE, Next, Pool},
};
use crate::settings::CacheKind;

const ROOT: usize = 0;

#[derive(Clone, Default)]
struct Node {
    parent: usize,
    children: Vec<usize>,
    tokens: Vec<u32>,
    scope: Scope,
    users: usize,
    /// When its last user left.
    left: u64,
    /// One for each pool.
    units: Vec<Option<Unit>>,
}

#[derive(Clone, Copy)]
struct Unit {
    number: usize,
    users: usize,
    /// When it was last left by a sequence that a later one may go on from.
    stamp: u64,
}

/// The place of one sequence.
#[derive(Default)]
pub(in crate::engine) struct Table {
    nodes: Vec<usize>,
    /// For each pool, the blocks whose units it uses.
    held: Vec<Range<usize>>,
    /// Its tokens that are final.
    pub filled: usize,
    /// Those and the ones that may yet be taken back.
    pub written: usize,
    pub scope: Scope,
    /// How many of its tokens others may reuse, and where they are likeliest to go on from.
    kept: usize,
    anchor: usize,
    /// The slot with the recurrent state after `filled` tokens, unless a block has that.
    state: Option<usize>,
    /// Those with later states, each after its number of tokens.
    pending: VecDeque<(usize, usize)>,
    spare: Vec<usize>,
}

#[derive(Clone)]
pub(in crate::engine) struct Cache {
    nodes: Vec<Node>,
    free_nodes: Vec<usize>,
    pools: Vec<Pool>,
    /// The pool of recurrent states.
    recurrent: Option<usize>,
    /// The tokens in a block, and the most that one call writes.
    page: usize,
    chunk: usize,
    reuse: Reuse,
    clock: u64,
}

impl Cache {
    /// Each pool has a kind, a number of units, and how many of them to keep for later prompts.
    pub fn new(
        pools: &[(CacheKind, usize, usize)],
        [page, chunk]: [usize; 2],
        reuse: Reuse,
    ) -> Cache {
        Cache {
            nodes: vec![Node { users: 1, ..Node::default() }],
            free_nodes: Vec::new(),
            pools: pools
                .iter()
                .map(|&(kind, units, keeps)| Pool::new(kind, units, keeps))
                .collect(),
            recurrent: pools.iter().position(|it| it.0 == CacheKind::Recurrent),
            page,
            chunk,
            reuse,
            clock: EXPENDABLE,
        }
    }

    /// The blocks whose units the token at this position needs, as far as they hold earlier ones.
    fn needed(&self, kind: CacheKind, position: usize) -> Range<usize> {
        let end = position.div_ceil(self.page);
        match kind {
            CacheKind::Full => 0..end,
            CacheKind::Window(tokens) => (position + 1).saturating_sub(tokens) / self.page..end,
            CacheKind::Recurrent if position.is_multiple_of(self.page) => {
                end.saturating_sub(1)..end
            }
            CacheKind::Recurrent => end..end,
        }
    }

    /// The end of the blocks that need a page, before a call that goes from `written` tokens toward `len`.
    fn wanted(&self, kind: CacheKind, written: usize, len: usize) -> usize {
        match kind {
            CacheKind::Full => len.div_ceil(self.page),
            CacheKind::Window(_) => len.min(written + self.chunk).div_ceil(self.page),
            CacheKind::Recurrent => 0,
        }
    }

    /// The blocks that spell the longest start of `ids`, and its length.
    fn longest_match(&self, ids: &[u32], scope: &Scope) -> (Vec<usize>, usize) {
        let (mut path, mut len) = (Vec::new(), 0);
        for wanted in ids.chunks(self.page) {
            // A block that matches only in part will be written to, so nobody else may need it.
            let usable = |&(known, node): &(usize, usize)| {
                let Node { users, children, .. } = &self.nodes[node];
                known == self.page || known > 0 && *users == 0 && children.is_empty()
            };
            let children = &self.nodes[path.last().copied().unwrap_or(ROOT)].children;
            let best = (children
                .iter()
                .filter(|&&node| self.nodes[node].scope.agrees_before(scope, len + self.page)))
            .map(|&node| (common(&self.nodes[node].tokens, wanted), node))
            .filter(usable)
            .max_by_key(|&(known, node)| {
                (known, self.nodes[node].users > 0, self.nodes[node].left)
            });
            let Some((known, node)) = best else { break };
            path.push(node);
            len += known;
            if known < self.page {
                break;
            }
        }
        (path, len)
    }

    /// The latest position, up to `known`, for which every pool still has what it needs.
    fn resumable(&self, path: &[usize], known: usize) -> usize {
        let has_all = |&position: &usize| {
            let has = |(at, pool): (usize, &Pool)| {
                let mut blocks = self.needed(pool.kind, position);
                pool.kind == CacheKind::Full
                    || blocks.all(|it| self.nodes[path[it]].units[at].is_some())
            };
            self.reuse.of(position) == position
                && (self.recurrent.is_none() || position.is_multiple_of(self.page))
                && self.pools.iter().enumerate().all(has)
        };
        let ends = (1..=known / self.page).rev().map(|blocks| blocks * self.page);
        [known].into_iter().chain(ends).find(has_all).unwrap_or(0)
    }

    /// A table with room for the text's next call, and with as much of it as the cache has, but for its last token.
    /// It is `None` if fewer than `spare` units of some pool would be left.
    pub fn admit(
        &mut self,
        Text { ids, prompt_len, scope, .. }: Text<'_>,
        spare: usize,
    ) -> Option<Table> {
        let (mut nodes, known) = self.longest_match(&ids[..ids.len() - 1], scope);
        let filled = self.resumable(&nodes, known);
        nodes.truncate(filled.div_ceil(self.page));
        let held = Vec::from_iter(self.pools.iter().map(|it| self.needed(it.kind, filled)));
        for (at, (pool, blocks)) in self.pools.iter().zip(&held).enumerate() {
            let units = nodes[blocks.clone()].iter().filter_map(|&node| self.nodes[node].units[at]);
            let new = self.wanted(pool.kind, filled, ids.len()).saturating_sub(blocks.end)
                + usize::from(pool.kind == CacheKind::Recurrent);
            if units.filter(|it| it.users == 0).count() + new + spare > pool.available() {
                return None;
            }
        }
        for (block, &node) in nodes.iter().enumerate() {
            let Node { users, tokens, units, .. } = &mut self.nodes[node];
            *users += 1;
            tokens.truncate(filled - block * self.page);
            let all = units.iter_mut().zip(&mut self.pools).zip(&held);
            for ((unit, pool), _) in all.filter(|it| it.1.contains(&block)) {
                let unit = unit.as_mut().expect("the table resumes where every pool has its units");
                pool.unused.remove(&(unit.stamp, node));
                unit.users += 1;
            }
        }
        let (kept, scope) = (self.reuse.kept(prompt_len), scope.clone());
        let anchor = kept.min(prompt_len);
        let mut table =
            Table { nodes, held, filled, written: filled, scope, kept, anchor, ..Table::default() };
        let has_room = self.grow(&mut table, ids.len(), 1);
        debug_assert!(has_room);
        Some(table)
    }

    /// Makes room for the next call, which goes toward `len` tokens in so many `rows`. False if there is none.
    pub fn grow(&mut self, table: &mut Table, len: usize, rows: usize) -> bool {
        while table.nodes.len() * self.page < len {
            let (parent, units) =
                (table.nodes.last().copied().unwrap_or(ROOT), vec![None; self.pools.len()]);
            let at = self.free_nodes.pop().unwrap_or(self.nodes.len());
            self.nodes.resize(self.nodes.len().max(at + 1), Node::default());
            self.nodes[at] =
                Node { parent, scope: table.scope.clone(), users: 1, units, ..Node::default() };
            self.nodes[parent].children.push(at);
            table.nodes.push(at);
        }
        for pool in 0..self.pools.len() {
            while table.held[pool].end < self.wanted(self.pools[pool].kind, table.written, len) {
                let Some(number) = self.allocate(pool) else { return false };
                let node = table.nodes[table.held[pool].end];
                self.nodes[node].units[pool] = Some(Unit { number, users: 1, stamp: EXPENDABLE });
                table.held[pool].end += 1;
            }
        }
        while let Some(pool) = self.recurrent.filter(|_| table.spare.len() < rows) {
            let Some(slot) = self.allocate(pool) else { return false };
            table.spare.push(slot);
        }
        true
    }

    fn allocate(&mut self, pool: usize) -> Option<usize> {
        loop {
            match self.pools[pool].next()? {
                Next::Unit(number) => return Some(number),
                // What follows a block is of no use without it.
                Next::Evict(node) if self.pools[pool].kind == CacheKind::Full => self.remove(node),
                Next::Evict(node) => {
                    self.free_unit(node, pool);
                    if self.is_useless(node) {
                        self.remove(node);
                    }
                }
            }
        }
    }

    fn free_unit(&mut self, node: usize, pool: usize) {
        if let Some(Unit { number, stamp, .. }) = self.nodes[node].units[pool].take() {
            self.pools[pool].unused.remove(&(stamp, node));
            self.pools[pool].free.insert(number);
        }
    }

    fn is_useless(&self, node: usize) -> bool {
        let Node { users, children, tokens, units, .. } = &self.nodes[node];
        *users == 0
            && children.is_empty()
            && (tokens.is_empty() || units.iter().all(Option::is_none))
    }

    /// Removes a block that has no users, with all that follow it, and those before it that only led to it.
    fn remove(&mut self, mut node: usize) {
        loop {
            let (parent, mut doomed) = (self.nodes[node].parent, vec![node]);
            self.nodes[parent].children.retain(|&child| child != node);
            while let Some(next) = doomed.pop() {
                (0..self.pools.len()).for_each(|pool| self.free_unit(next, pool));
                doomed.extend(std::mem::take(&mut self.nodes[next]).children);
                self.free_nodes.push(next);
            }
            if !self.is_useless(parent) {
                return;
            }
            node = parent;
        }
    }

    /// How many of `count` more tokens one call should write. A recurrent state can be kept only at a block's end.
    pub fn trimmed(&self, table: &Table, count: usize) -> usize {
        let aligned =
            ((table.written + count) / self.page * self.page).saturating_sub(table.written);
        if self.recurrent.is_some() && aligned > 0 { aligned } else { count }
    }

    /// Fills the table's row of a pool for a call that writes `count` more tokens: its pages, or the slots to read and to write.
    pub fn row(&self, table: &mut Table, (pool, count): (usize, usize), row: &mut [i32]) {
        let number =
            |block: usize| self.nodes[table.nodes[block]].units[pool].map_or(0, |it| it.number);
        if self.recurrent != Some(pool) {
            return table.held[pool].clone().for_each(|block| row[block] = number(block) as i32);
        }
        let old = table.pending.back().map(|it| it.1).or(table.state);
        let old = old.or(table.held[pool].clone().next().map(number)).unwrap_or(0);
        let new = table.spare.pop().expect("room was made for the row");
        table.pending.push_back((table.written + count, new));
        row.copy_from_slice(&[old as i32, new as i32]);
    }

    /// Makes the next written tokens final, which must be those of whole rows.
    pub fn commit(&mut self, table: &mut Table, ids: &[u32]) {
        for &id in ids {
            if table.filled < table.kept {
                self.nodes[table.nodes[table.filled / self.page]].tokens.push(id);
            }
            table.filled += 1;
        }
        for pool in 0..self.pools.len() {
            let (kind, held) = (self.pools[pool].kind, table.held[pool].clone());
            let needed = self.needed(kind, table.filled);
            let first = if kind == CacheKind::Recurrent { held.end } else { needed.start };
            // A later prompt often starts with this one, but seldom with a part of the answer.
            let wanted = match kind {
                CacheKind::Window(_) => {
                    self.needed(kind, table.anchor.saturating_sub(self.page)).start
                }
                _ => 0,
            }..table.anchor.div_ceil(self.page);
            for block in (held.start..first).take_while(|_| !ids.is_empty()) {
                self.leave(table.nodes[block], pool, wanted.contains(&block));
                table.held[pool].start += 1;
            }
        }
        while let Some((end, slot)) = table.pending.pop_front_if(|it| it.0 <= table.filled) {
            table.spare.extend(table.state.replace(slot));
            if let Some(pool) =
                self.recurrent.filter(|_| end == table.filled && end.is_multiple_of(self.page))
            {
                let (block, unit) =
                    (end / self.page - 1, Unit { number: slot, users: 1, stamp: EXPENDABLE });
                self.nodes[table.nodes[block]].units[pool] = Some(unit);
                (table.held[pool], table.state) = (block..block + 1, None);
            }
        }
    }

    /// Takes back the tokens that are not final.
    pub fn rewind(&mut self, table: &mut Table) {
        table.written = table.filled;
        if let Some(pool) = self.recurrent {
            let slots = table.pending.drain(..).map(|it| it.1).chain(table.spare.drain(..));
            self.pools[pool].free.extend(slots);
        }
    }

    fn leave(&mut self, node: usize, pool: usize, is_wanted: bool) {
        let Some(unit) = &mut self.nodes[node].units[pool] else { return };
        unit.users -= 1;
        if is_wanted || unit.stamp != EXPENDABLE {
            self.clock += 1;
            unit.stamp = self.clock;
        }
        if unit.users == 0 {
            self.pools[pool].unused.insert((unit.stamp, node));
        }
    }

    /// The last blocks are left first, and so are evicted first.
    pub fn release(&mut self, mut table: Table) {
        table.spare.extend(table.state.take());
        self.rewind(&mut table);
        for (block, &node) in table.nodes.iter().enumerate().rev() {
            for (pool, _) in table.held.iter().enumerate().filter(|it| it.1.contains(&block)) {
                self.leave(node, pool, true);
            }
            self.nodes[node].users -= 1;
            self.nodes[node].left = self.clock;
            if self.is_useless(node) {
                self.remove(node);
            }
        }
    }
}

#[cfg(test)]
mod tests;
