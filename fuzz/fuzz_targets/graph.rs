//! Edge lists, Matrix Market and DIMACS. Whatever is read must also search correctly.
#![no_main]

use tilegrad::graph::Graph;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((_folder, path)) = tilegrad_fuzz::unpack(input, &["a.txt", "a.el"]) else { return };
    let Ok(graph) = Graph::read(path, false) else { return };
    assert_eq!(graph.each_arc().count() as u64, graph.arcs());
    if let Some((source, _)) = graph.each_arc().next() {
        graph.search_serially(source).unwrap().verify().unwrap();
    }
});
