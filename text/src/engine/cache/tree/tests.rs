use super::*;

fn admit(cache: &mut Cache, ids: &[u32], spare: usize) -> Option<Table> {
    cache.admit(Text { ids, prompt_len: ids.len(), scope: &Scope::default(), images: None }, spare)
}

/// Reads all of a prompt, and gives how much of it was known.
fn read(cache: &mut Cache, ids: &[u32]) -> (Table, usize) {
    let mut table = admit(cache, ids, 0).unwrap();
    let known = table.filled;
    for chunk in ids[known..].chunks(cache.chunk) {
        assert!(cache.grow(&mut table, ids.len(), 1));
        table.written += chunk.len();
        cache.commit(&mut table, chunk);
    }
    (table, known)
}

#[test]
fn full_pages_are_shared_and_a_free_last_one_is_continued() {
    let mut cache = Cache::new(&[(CacheKind::Full, 6, 6)], [4, 8], Reuse::All);
    let (first, _) = read(&mut cache, &[1, 2, 3, 4, 5, 6]);
    let (second, known) = read(&mut cache, &[1, 2, 3, 4, 5, 7]);
    assert_eq!((known, &first.nodes[..], &second.nodes[..]), (4, &[1, 2][..], &[1, 3][..]));
    cache.release(first);
    assert_eq!(read(&mut cache, &[1, 2, 3, 4, 5, 6, 8, 9, 9]).1, 6);
    for (len, spare) in [(8, 1), (9, 0)] {
        assert!(admit(&mut cache, &vec![7; len], spare).is_none());
    }
    assert_eq!(read(&mut cache, &[1, 2, 3, 4]).1, 0);
}

#[test]
fn only_a_window_and_what_is_kept_touch_memory() {
    let pools = [(CacheKind::Full, 9999, 300), (CacheKind::Window(8), 9999, 12)];
    let mut cache = Cache::new(&pools, [4, 8], Reuse::All);
    for first in 0..9 {
        let ids = Vec::from_iter(first..first + 1000);
        let (table, _) = read(&mut cache, &ids);
        cache.release(table);
        let (table, known) = read(&mut cache, &[&ids[..], &[7, 7]].concat());
        assert_eq!(known, 1000);
        cache.release(table);
    }
    let touched = Vec::from_iter(cache.pools.iter().map(|it| it.free.len() + it.unused.len()));
    assert!(touched[0] <= 300 + 252 && touched[1] <= 12 + 7, "{touched:?}");
}

/// Each cell and each slot of a pretend cache holds the whole sequence up to it, as a model's do.
#[test]
fn every_table_always_reads_its_own_past() {
    use CacheKind::*;
    const PAGE: usize = 3;
    let layouts: [&[_]; 5] = [
        &[(Full, 12, 12)],
        &[(Full, 16, 5), (Window(4), 12, 4)],
        &[(Window(5), 14, 14)],
        &[(Recurrent, 9, 9)],
        &[(Full, 20, 20), (Window(2), 12, 12), (Recurrent, 12, 3)],
    ];
    for (pools, reuse) in
        layouts.into_iter().flat_map(|it| [(it, Reuse::All), (it, Reuse::Chunks(6))])
    {
        let (mut random, mut cache) =
            (fastrand::Rng::with_seed(1), Cache::new(pools, [PAGE, 6], reuse));
        let empty = Vec::from_iter(cache.pools.iter().map(Pool::available));
        let (mut cells, mut reused) = (vec![vec![Vec::new(); 20 * PAGE]; pools.len()], 0);
        let mut running = Vec::<(Table, Vec<u32>)>::new();
        for _ in 0..6000 {
            let ids: Vec<u32> = (0..random.usize(1..14)).map(|_| random.u32(..9) / 8).collect();
            if random.u8(..3) == 0
                && let Some(table) = admit(&mut cache, &ids, 0)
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
            let drafts = if table.filled + 1 == ids.len() { random.usize(..4) } else { 0 };
            let all =
                Vec::from_iter(ids.iter().copied().chain((0..drafts).map(|_| random.u32(..2))));
            if random.u8(..6) == 0 || all.len() > 60 || !cache.grow(table, all.len(), 1 + drafts) {
                cache.release(running.remove(index).0);
                continue;
            }
            let first = cache.trimmed(table, random.usize(1..=6.min(ids.len() - table.filled)));
            for count in [first].into_iter().chain(vec![1; drafts]) {
                let (start, end) = (table.written, table.written + count);
                for (pool, cells) in cells.iter_mut().enumerate() {
                    let (kind, mut row) = (pools[pool].0, [0; 20]);
                    let len = if kind == Recurrent { 2 } else { row.len() };
                    cache.row(table, (pool, count), &mut row[..len]);
                    if kind == Recurrent {
                        assert!(start == 0 || cells[row[0] as usize] == all[..start]);
                        cells[row[1] as usize] = all[..end].to_vec();
                        continue;
                    }
                    let cell = |at: usize| row[at / PAGE] as usize * PAGE + at % PAGE;
                    (start..end).for_each(|at| cells[cell(at)] = all[..=at].to_vec());
                    let seen =
                        if let Window(it) = kind { (start + 1).saturating_sub(it) } else { 0 };
                    assert!((seen..end).all(|at| cells[cell(at)] == all[..=at]));
                }
                table.written = end;
            }
            let accepted = random.usize(..=drafts);
            *ids = all[..ids.len() + accepted].to_vec();
            for count in [first].into_iter().chain(vec![1; accepted]) {
                cache.commit(table, &ids[table.filled..][..count]);
            }
            cache.rewind(table);
        }
        running.into_iter().for_each(|(table, _)| cache.release(table));
        assert!(reused > 100, "{pools:?}: {reused}");
        assert!(cache.pools.iter().map(Pool::available).eq(empty));
        assert!(cache.nodes.len() < 200, "{pools:?} leaks blocks");
    }
}
