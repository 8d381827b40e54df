//! Who has which page of a shared cache, and which tokens each page holds.
//!
//! Pages form a tree in which a path from the root spells a sequence. A full page may have many
//! users. One that has none keeps its tokens, until it is the longest unused and another is needed.

use std::collections::BTreeSet;

use super::Scope;

/// How many tokens two sequences start with alike.
pub(super) fn common(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

#[derive(Clone, Default)]
struct Page {
    parent: Option<usize>,
    children: Vec<usize>,
    tokens: Vec<u32>,
    scope: Scope,
    users: usize,
    /// When its last user left.
    left: u64,
}

/// The pages of one sequence.
#[derive(Default)]
pub(super) struct Table {
    pub pages: Vec<usize>,
    /// The tokens that they hold.
    pub filled: usize,
    pub scope: Scope,
}

pub(super) struct Pages {
    /// The last is the root, which is no page of the cache.
    pages: Vec<Page>,
    /// The tokens in a full page.
    len: usize,
    /// Those without users, by when they were left. A page comes after its children.
    unused: BTreeSet<(u64, usize)>,
    clock: u64,
}

impl Pages {
    pub fn new(count: usize, len: usize) -> Pages {
        let unused = (0..count).map(|page| (0, page)).collect();
        Pages { pages: vec![Page::default(); count + 1], len, unused, clock: 0 }
    }

    pub fn clear(&mut self) {
        *self = Pages::new(self.root(), self.len);
    }

    fn root(&self) -> usize {
        self.pages.len() - 1
    }

    /// A table with room for `ids`, and with as many of them as the cache has for `scope`, but for the last.
    /// It is `None` if fewer than `spare` pages would stay unused.
    pub fn admit(&mut self, ids: &[u32], scope: &Scope, spare: usize) -> Option<Table> {
        let (mut table, mut parent) =
            (Table { scope: scope.clone(), ..Table::default() }, self.root());
        for wanted in ids[..ids.len() - 1].chunks(self.len) {
            // A page that matches only in part will be written to, so nobody else may need it.
            let usable = |&(known, page): &(usize, usize)| {
                let Page { users, children, .. } = &self.pages[page];
                known == self.len || known > 0 && *users == 0 && children.is_empty()
            };
            let children = self.pages[parent]
                .children
                .iter()
                .filter(|&&page| self.pages[page].scope == *scope);
            let matches = children.map(|&page| (common(&self.pages[page].tokens, wanted), page));
            let best = matches.filter(usable).max_by_key(|&(known, page)| {
                (known, self.pages[page].users > 0, self.pages[page].left)
            });
            let Some((known, page)) = best else { break };
            table.pages.push(page);
            (table.filled, parent) = (table.filled + known, page);
            if known < self.len {
                break;
            }
        }
        let shared = table.pages.iter().filter(|&&page| self.pages[page].users > 0).count();
        if ids.len().div_ceil(self.len) - shared + spare > self.unused.len() {
            return None;
        }
        for (index, &number) in table.pages.iter().enumerate() {
            let page = &mut self.pages[number];
            self.unused.remove(&(page.left, number));
            page.users += 1;
            page.tokens.truncate(table.filled - index * self.len);
        }
        self.grow(&mut table, ids.len()).then_some(table)
    }

    /// Adds pages until the table has room for `tokens`, or none is left.
    pub fn grow(&mut self, table: &mut Table, tokens: usize) -> bool {
        while table.pages.len() * self.len < tokens {
            let Some((_, page)) = self.unused.pop_first() else { return false };
            let parent = table.pages.last().copied().unwrap_or(self.root());
            let scope = table.scope.clone();
            let fresh = Page { parent: Some(parent), scope, users: 1, ..Page::default() };
            let old = std::mem::replace(&mut self.pages[page], fresh);
            debug_assert!(old.children.is_empty());
            if let Some(former) = old.parent {
                self.pages[former].children.retain(|&child| child != page);
            }
            self.pages[parent].children.push(page);
            table.pages.push(page);
        }
        true
    }

    /// Notes that the table's next tokens have been written.
    pub fn fill(&mut self, table: &mut Table, ids: &[u32]) {
        for &id in ids {
            self.pages[table.pages[table.filled / self.len]].tokens.push(id);
            table.filled += 1;
        }
    }

    pub fn release(&mut self, table: Table) {
        for &number in table.pages.iter().rev() {
            let page = &mut self.pages[number];
            page.users -= 1;
            if page.users == 0 {
                self.clock += 1;
                page.left = self.clock;
                self.unused.insert((page.left, number));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(pages: &mut Pages, ids: &[u32]) -> (Table, usize) {
        let mut table = pages.admit(ids, &Scope::default(), 0).unwrap();
        let known = table.filled;
        pages.fill(&mut table, &ids[known..]);
        (table, known)
    }

    #[test]
    fn full_pages_are_shared_and_a_free_last_one_is_continued() {
        let mut pages = Pages::new(6, 4);
        let (first, _) = read(&mut pages, &[1, 2, 3, 4, 5, 6]);
        let (second, known) = read(&mut pages, &[1, 2, 3, 4, 5, 7]);
        assert_eq!((known, &first.pages[..], &second.pages[..]), (4, &[0, 1][..], &[0, 2][..]));
        pages.release(first);
        assert_eq!(read(&mut pages, &[1, 2, 3, 4, 5, 6, 8, 9, 9]).1, 6);
        for (len, spare) in [(8, 1), (9, 0)] {
            assert!(pages.admit(&vec![7; len], &Scope::default(), spare).is_none());
        }
        assert_eq!(read(&mut pages, &[1, 2, 3, 4]).1, 0);
    }

    /// Each cell of a pretend cache holds the whole sequence up to it, as a model's keys depend on.
    #[test]
    fn every_table_always_reads_its_own_past() {
        let (mut random, mut pages) = (fastrand::Rng::with_seed(1), Pages::new(12, 3));
        let (mut cells, mut running) = (vec![Vec::new(); 36], Vec::<(Table, Vec<u32>)>::new());
        let mut reused = 0;
        for _ in 0..20_000 {
            let ids: Vec<u32> = (0..random.usize(1..14)).map(|_| random.u32(..6) / 5).collect();
            if random.u8(..3) == 0
                && let Some(table) = pages.admit(&ids, &Scope::default(), 0)
            {
                reused += table.filled;
                running.push((table, ids));
            }
            if running.is_empty() {
                continue;
            }
            let index = random.usize(..running.len());
            let (table, ids) = &mut running[index];
            ids.extend((table.filled == ids.len()).then(|| random.u32(..2)));
            if random.u8(..4) == 0 || !pages.grow(table, ids.len()) {
                pages.release(running.remove(index).0);
                continue;
            }
            let written = table.filled..random.usize(table.filled + 1..=ids.len());
            written
                .clone()
                .for_each(|at| cells[table.pages[at / 3] * 3 + at % 3] = ids[..=at].to_vec());
            pages.fill(table, &ids[written]);
            for (table, ids) in &running {
                assert!(
                    (0..table.filled)
                        .all(|at| cells[table.pages[at / 3] * 3 + at % 3] == ids[..=at])
                );
            }
        }
        running.into_iter().for_each(|(table, _)| pages.release(table));
        assert!(reused > 2000 && pages.unused.len() == 12, "{reused}");
    }
}
