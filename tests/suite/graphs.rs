//! Breadth-first search, and the readers of graphs.

use crate::common::{Folder, assert_contains, cpu, test_data};
use tilegrad::graph::Graph;
use tilegrad::{Device, block_on};

fn check(graph: &Graph, device: &Device, sources: &[u64]) {
    let mut searcher = graph.searcher(device).unwrap();
    for &source in sources {
        let (search, serial) = (block_on(searcher.search(source)).unwrap(), graph.search_serially(source).unwrap());
        assert!(search.depths().eq(serial.depths()), "{graph:?} from {source} on {device}");
        search.verify().unwrap();
    }
}

/// From nearly empty to dense, so with self-loops, repeated arcs and isolated vertices, and in both directions.
fn check_random_graphs(device: &Device, largest: u64) {
    for (seed, vertices) in (0..).zip([1, 2, 63, 64, 65, 500, largest]) {
        for (edges, undirected) in
            [0, vertices / 2, 2 * vertices, 40 * vertices].into_iter().zip([false, true, false, seed % 2 == 0])
        {
            check(
                &Graph::uniform(vertices, edges, undirected, seed).unwrap(),
                device,
                &[0, vertices / 2, vertices - 1],
            );
        }
    }
    check(&Graph::kronecker(largest.ilog2(), 16, 1).unwrap(), device, &[0, 1, 2, 3]);
    check(&Graph::grid(23, 17).unwrap(), device, &[0, 200]);
    assert_contains(
        &block_on(Graph::from_edges(&[], false).unwrap().searcher(device).unwrap().search(0))
            .err()
            .unwrap()
            .to_string(),
        &["it is empty"],
    );
}

/// Two hubs that share their leaves, and a tail behind the second.
fn hubs(leaves: u64) -> Graph {
    Graph::from_edges(
        &(3..3 + leaves).flat_map(|leaf| [(0, leaf), (leaf, 1)]).chain([(1, 2)]).collect::<Vec<_>>(),
        false,
    )
    .unwrap()
}

#[test]
fn the_cpu_agrees_with_the_serial_search() {
    [1, 3].into_iter().for_each(|threads| check_random_graphs(&cpu(None, threads), 30_000));
    check(&hubs(100_000), &cpu(None, 2), &[0, 7]);
    check(&Graph::grid(100_000, 1).unwrap(), &cpu(None, 2), &[0]);
    // Its third level is large enough for threads to share, and too small a part of the whole to go bottom-up.
    check(&Graph::uniform(100_000, 6_500_000, false, 1).unwrap(), &cpu(None, 3), &[0, 1, 2, 3, 4, 5]);
}

#[test]
fn a_grid_has_the_depths_of_its_geometry() {
    let grid = Graph::grid(7, 5).unwrap();
    let search = grid.search_serially(0).unwrap();
    assert!(
        search.depths().eq((0..35).map(|at| (u64::from(at), at % 7 + at / 7)))
            && search.path_to(34).unwrap().len() == 11
    );
}

#[cfg(feature = "gpu")]
#[test]
#[ignore = "needs a GPU; a software one will do"]
fn the_gpu_agrees_with_the_serial_search_whole_and_in_shards() {
    check_random_graphs(&crate::gpu::gpu("default"), 30_000);
    check_random_graphs(&crate::gpu::gpu("tiny"), 600);
    check(&hubs(3000), &crate::gpu::gpu("tiny"), &[0, 7]);
}

#[cfg(feature = "gpu")]
#[test]
#[ignore = "needs a GPU; a software one will do"]
fn the_gpu_takes_a_huge_hub_a_deep_path_and_more_arcs_than_one_binding() {
    let device = crate::gpu::gpu("default");
    check(&hubs(1_000_000), &device, &[0]);
    check(&Graph::grid(100_001, 1).unwrap(), &device, &[0]);
    check(&Graph::uniform(1 << 20, 17 << 20, true, 1).unwrap(), &device, &[0]);
}

fn statistics(folder: &Folder, arguments: &str) -> [u64; 5] {
    let result = folder.run(&format!("bfs {arguments} --json")).json();
    ["vertices", "edges", "reached", "max_depth", "depth_sum"].map(|field| result[field].as_u64().unwrap())
}

#[test]
fn one_graph_in_every_format() {
    let folder = Folder::new();
    let files: [(&str, Vec<u8>); 10] = [
        ("snap.txt", "# Directed graph\r\n# From\tTo\r\n1\t2\r\n2\t3\r\n\r\n4\t1".into()),
        ("spaces", "  1   2 0,5\n2 3 x y\n% remark\n4 1\n".into()),
        ("a.csv", "\u{feff}\"from node\",\"to node\",weight\n\"1\",\"2\",0.5\n2, 3,1\n,,\n4,1,\n".into()),
        ("b.csv", "id;weight;Target;Source\n7;0,5;2;1\n8;1;3;2\n9;1;1;4\n".into()),
        ("c.csv", "sep=,\nname,from,to\n\"Ash; or, Elm\",1.0,2.0\nOak,2,3\n\"Yew tree\",4,1\n".into()),
        ("c.gz", crate::common::gzip(b"1 2\n2 3\n4 1\n")),
        ("utf16.txt", "\u{feff}1\t2\r\n2\t3\r\n4\t1\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("a.mtx", "%%MatrixMarket matrix coordinate real general\n% remark\n4 4 3\n1 2 .5\n2 3 -1e3\n4 1 0\n".into()),
        ("b.mtx", "%%MatrixMarket matrix coordinate pattern general\n4 4 3\n1 2\n2 3\n4 1\n".into()),
        ("a.gr", "c remark\np sp 4 3\na 1 2 9\nc remark\na 2 3 9\na 4 1 9\n".into()),
    ];
    for (name, bytes) in files {
        let path = folder.write(name, bytes);
        assert_eq!(statistics(&folder, &format!("{name} --source 1 --device cpu")), [4, 3, 3, 2, 3], "{name}");
        assert_eq!(
            statistics(&folder, &format!("{name} --source 1 --device cpu --undirected")),
            [4, 6, 4, 2, 4],
            "{name}"
        );
        crate::damaged_files::survives(&folder, name, || {
            Graph::read(&path, false)
                .is_ok_and(|graph| graph.search_serially(1).is_ok_and(|search| search.verify().is_ok()))
        });
    }
}

#[test]
fn huge_ids_and_headers_cost_nothing_and_answers_use_the_files_ids() {
    let folder = Folder::new();
    folder.write("sparse", "18446744073709551615 5\n5 900000000000\n");
    let path = folder.run("bfs sparse --source 18446744073709551615 --to 900000000000 --json --device cpu").json();
    assert_eq!(path["path"], serde_json::json!([u64::MAX, 5, 900_000_000_000u64]));
    folder.write("vast.mtx", "%%MatrixMarket matrix coordinate pattern symmetric\n900000000000 900000000000 1\n7 3\n");
    assert_eq!(statistics(&folder, "vast.mtx --source 3 --device cpu"), [900_000_000_000, 2, 2, 1, 1]);
    assert_eq!(statistics(&folder, "vast.mtx --source 4 --device cpu")[2], 1);
    folder.run("bfs sparse --source 6 --device cpu").fails(1, &["no vertex 6"]);
}

#[test]
fn a_malformed_line_is_reported_with_its_number() {
    let folder = Folder::new();
    let cases = [
        ("1 2\n3\n", "line 2"),
        ("a,b\n1,2\n1,-2\n", "line 3"),
        ("1,,3\n", "line 1"),
        ("1.5 2\n", "line 1"),
        ("1,2\n3,\"1,000\"\n", "`1,000`"),
        ("p sp 2 1\na 1 3 1\n", "line 2"),
        ("p sp 2 999999999999\na 1 2 1\n", "promises"),
    ];
    for (text, message) in cases {
        folder.write("graph", text);
        folder.run("bfs graph --source 1 --device cpu").fails(1, &["graph", message]);
    }
}

#[test]
#[ignore = "needs TILEGRAD_TEST_DATA and a GPU; a software one will do"]
fn real_graphs_give_their_known_results_on_both_devices() {
    let small = [14, 256, 13, 1, 12];
    let cases = [
        ("wiki-Vote.txt", 30, [7115, 103_689, 2316, 5, 6920]),
        ("rome99.gr", 1, [3353, 8870, 3353, 47, 92_781]),
        ("chesapeake.mtx", 1, [39, 340, 39, 2, 65]),
        ("gapbs/4.el", 0, small),
        ("gapbs/4.gr", 1, small),
        ("gapbs/4.mtx", 1, small),
        ("gapbs/4w.mtx", 1, small),
    ];
    for ((name, source, expected), device) in
        cases.into_iter().flat_map(|case| [(case, "cpu"), (case, "gpu --gpu-limits default")])
    {
        assert_eq!(
            statistics(
                &Folder::new(),
                &format!("{} --source {source} --device {device}", test_data(&format!("graphs/{name}")))
            ),
            expected,
            "{name}"
        );
    }
}
