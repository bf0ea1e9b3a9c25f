//! Edge lists as pandas, R, NumPy, Gephi and people write them.

use crate::common::{Folder, Outcome, assert_contains};
use serde_json::json;
use tilegrad::graph::Graph;

fn search(folder: &Folder, text: &str, flags: &str) -> Outcome {
    folder.write("graph", text);
    folder.run(&format!("bfs graph --source 1 --to 4 --device cpu --json {flags}"))
}

/// Each file is the path 1, 2, 3, 4.
#[track_caller]
fn assert_is_the_path(text: &str, flags: &str, columns: [&str; 2]) -> String {
    let outcome = search(&Folder::new(), text, flags);
    let result = outcome.lines().pop().unwrap_or_else(|| panic!("{text}: {}", outcome.stderr));
    let found = ["path", "vertices", "columns"].map(|field| &result[field]);
    assert_eq!(found, [&json!([1, 2, 3, 4]), &json!(4), &json!(columns)], "{text}");
    outcome.stderr
}

#[test]
fn the_ends_are_found_wherever_they_are() {
    let cases = [
        (",node_1,node_2\n0,1,2\n1,2,3\n2,3,4\n", ["node_1", "node_2"]),
        (",a,b,weight\n7,1,2,9\n3,2,3,9\n5,3,4,9\n", ["a", "b"]),
        (",0,1\n0,1,2\n1,2,3\n2,3,4\n", ["0", "1"]),
        (",Unnamed: 0,p,q\n0,0,1,2\n1,1,2,3\n2,2,3,4\n", ["p", "q"]),
        ("\tcites\tis cited\n0\t1\t2\n1\t2\t3\n2\t3\t4\n", ["cites", "is cited"]),
        ("id,u,v\n1,1,2\n2,2,3\n3,3,4\n", ["u", "v"]),
        ("edge_id;p;q\n11;1;2\n12;2;3\n13;3;4\n", ["p", "q"]),
        ("id,parent,weight\n1,2,5\n2,3,5\n3,4,5\n", ["id", "parent"]),
        ("\"from\" \"to\"\n\"1\" 1 2\n\"2\" 2 3\n\"3\" 3 4\n", ["from", "to"]),
        ("\"V1\"\t\"V2\"\n\"8\"\t1\t2\n\"20\"\t2\t3\n\"21\"\t3\t4\n", ["V1", "V2"]),
        ("\"\",\"from\",\"to\"\n\"1\",1,2\n\"2\",2,3\n\"3\",3,4\n", ["from", "to"]),
        ("from to\nash 1 2\nelm 2 3\noak 3 4\n", ["from", "to"]),
        ("from,to\n1,2,0.5\n2,3,0.5\n3,4,0.5\n", ["from", "to"]),
        ("from,total,to\n1,50,2\n2,60,3\n3,70,4\n", ["from", "to"]),
        ("topic,fromage,SrcID,DstID\n7,8,1,2\n7,8,2,3\n7,8,3,4\n", ["SrcID", "DstID"]),
        ("from_date,to_date,node1,node2\n2001,2002,1,2\n2001,2002,2,3\n2001,2002,3,4\n", ["node1", "node2"]),
        ("target_user,source_user\n2,1\n3,2\n4,3\n", ["source_user", "target_user"]),
        ("source,target,source_id,target_id\nA,B,1,2\nB,C,2,3\nC,D,3,4\n", ["source_id", "target_id"]),
        ("name\tFrom Node\tTo Node\nNew York\t1\t2\nRome\t2\t3\n\t3\t4\n", ["From Node", "To Node"]),
        ("Roads of 2024, by town\n\nSOURCE;TARGET\n1;2\n;\n2;3\n3;4\n", ["SOURCE", "TARGET"]),
        ("My graph,,\np,q,weight\n1,2,1\n2,3,1\n3,4,1\n", ["p", "q"]),
        ("# weight source target\n9 1 2\n9 2 3\n9 3 4\n", ["source", "target"]),
        ("# Edges from one town to another\n1 2\n2 3\n3 4\n", ["1", "2"]),
        ("1.000000000000000000e+00 2.000000000000000000e+00\n2.00 3.\n30e-1 0.4E1\n", ["1", "2"]),
        ("row,col,weight\n2,3,9\n1,2,9\n3,4,9\n", ["row", "col"]),
        ("from_port,to_port,ships,tonnes\n1,2,8,9\n2,3,8,9\n3,4,8,9\n", ["from_port", "to_port"]),
        ("OBJECTID,FROMNODENO,TONODENO\n7,1,2\n8,2,3\n9,3,4\n", ["FROMNODENO", "TONODENO"]),
        ("\"from\",\"to\"\n\"1\",\"2\",0.5\n\"2\",\"3\",0.5\n\"3\",\"4\",0.5\n", ["from", "to"]),
        ("\"from\" \"to\"\n\"3\" \"1\" \"2\"\n\"5\" \"2\" \"3\"\n\"8\" \"3\" \"4\"\n", ["from", "to"]),
        ("# Format: source target\n2 3 9\n1 2 9\n3 4 9\n", ["1", "2"]),
        ("# weight,u,v\n9,1,2\n9,2,3\n9,3,4\n", ["u", "v"]),
        ("% MatrixMarket file, converted\nEdge list of my graph\n1 2\n2 3\n3 4\n", ["1", "2"]),
        ("from\tto\n1\t\t2\n2\t\t3\n3\t\t4\n", ["from", "to"]),
        ("1 2 {}\n2 3 {'weight': 4}\n3 4 {}\n", ["1", "2"]),
        ("Source,Target,Type,Id\n2,1,Undirected,0\n3,2,Undirected,1\n4,3,Undirected,2\n", ["Source", "Target"]),
        ("Source,Target,Type\n1,2,Directed\n3,2,undirected\n3,4,Directed\n", ["Source", "Target"]),
        ("%MatrixMarket matrix coordinate pattern symmetric\n4 4 3\n2 1\n3 2\n4 3\n", ["1", "2"]),
        ("%MatrixMarket matrix coordinate pattern symmetric\n% 4 4 3\n2 1\n3 2\n4 3\n", ["1", "2"]),
        ("% sym unweighted\n% 3 4 4\n2 1\n3 2\n4 3\n", ["1", "2"]),
        ("# undirected graph: roads\n2 1\n3 2\n4 3\n", ["1", "2"]),
    ];
    for (text, columns) in cases {
        assert_eq!(assert_is_the_path(text, "", columns), "", "{text}");
    }
}

#[test]
fn a_direction_that_the_file_gives_is_kept() {
    let folder = Folder::new();
    let arcs = |text: &str| Graph::read(folder.write("graph", text), false).unwrap().each_arc().collect::<Vec<_>>();
    assert_eq!(arcs("% asym unweighted\n2 1\n"), [(2, 1)]);
    assert_eq!(arcs("Source,Target,Type\n1,2,Directed\n3,2,Undirected\n3,3,Undirected\n").len(), 4);
    assert_eq!(arcs("1e+05 9007199254740993.0\n"), [(100_000, 9_007_199_254_740_993)]);
}

#[test]
fn ambiguous_columns_are_reported_and_can_be_chosen() {
    let folder = Folder::new();
    let others_meant = [
        ("a,b,c\n0,1,2\n1,2,3\n2,3,4\n", "b,c", ["b", "c"]),
        ("to,x\n2,1\n3,2\n4,3\n", "X,1", ["x", "to"]),
        ("x,y,from\n9,2,1\n7,3,2\n9,4,3\n", "3,2", ["from", "y"]),
        ("from,src,to,dst\n5,1,6,2\n5,2,6,3\n5,3,6,4\n", "src,dst", ["src", "dst"]),
        ("town,p,q\nRome,1,2\nOslo,2,3\nBern,3,4\n", "p,q", ["p", "q"]),
        ("0,1,2\n1,2,3\n2,3,4\n", "2,3", ["2", "3"]),
    ];
    for (text, chosen, columns) in others_meant {
        assert_contains(&search(&folder, text, "").stderr, &["ambiguous", "--columns A,B"]);
        assert_eq!(assert_is_the_path(text, &format!("--columns {chosen}"), columns), "");
    }
    assert_contains(&search(&folder, "% bip unweighted\n1 4\n", "").succeeds().stderr, &["bipartite"]);
    assert_contains(&search(&folder, "0,1\n1,4\n", "").succeeds().stderr, &["pandas"]);
    let doubted = [
        ("a,b,c\n2,3,7\n1,2,7\n3,4,7\n", ["a", "b"]),
        ("id,parent,depth\n1,2,7\n2,3,7\n3,4,7\n", ["id", "parent"]),
        ("index,p,q\n0,1,2\n1,2,3\n2,3,4\n", ["p", "q"]),
        ("from,to\n1,2,7\n2,3,7\n3,4,7\n", ["from", "to"]),
        ("1 2 5\n2 3 5\n3 4 5\n", ["1", "2"]),
        (" p q\n0 1 2\n1 2 3\n2 3 4\n", ["p", "q"]),
        ("from to\n1 1 2\n2 2 3\n3 3 4\n", ["from", "to"]),
        ("\"1\" 1 2\n\"2\" 2 3\n\"3\" 3 4\n", ["2", "3"]),
    ];
    for (text, columns) in doubted {
        assert_contains(&assert_is_the_path(text, "", columns), &["Reading columns", "--columns A,B"]);
    }

    let path = folder.write("graph", "a,b,c\n0,1,2\n1,2,3\n");
    assert!(Graph::read_columns(path, false, ["c", "b"]).unwrap().each_arc().eq([(2, 1), (3, 2)]));
    let shown = folder.run("bfs graph --source 1 --columns b,c").succeeds().stdout;
    assert_contains(&shown, &["from column b to column c", "one way"]);
    for (columns, message) in [("a,d", "`a`, `b`, `c`"), ("0,1", "from 1 to 3"), ("a,1", "twice"), ("a", "two columns")]
    {
        folder.run(&format!("bfs graph --source 1 --columns {columns}")).fails(2, &[message]);
    }
    search(&folder, "p sp 4 1\na 1 2 1\n", "--columns 1,2").fails(2, &["edge lists"]);
}

#[test]
fn what_cannot_be_read_rightly_is_refused() {
    let late = format!("a,b\n{}1,x\n", "1,2\n".repeat(500));
    let cases = [
        ("1.23457E+11 2\n", "rounded"),
        ("1.8e19 2\n", "rounded"),
        ("1 2.5e0\n", "`2.5e0`"),
        ("1 1e99\n", "1e99"),
        ("1 nan\n", "line 1"),
        ("from,to\n1,2\n#N/A,3\n", "`#N/A`"),
        ("Source,Target,Type\n1,2,Undirected\n2,3,Undirected.\n", "neither"),
        ("ann,bob\nbob,cy\n", "line 2"),
        ("a,b\nx,y\n1,2\n", "line 2"),
        ("from,to,weight,year\nann,bob,1,2\n", "`ann`"),
        (&late, "graph, line 502: the second vertex"),
    ];
    for (text, message) in cases {
        search(&Folder::new(), text, "").fails(1, &[message]);
    }
}
