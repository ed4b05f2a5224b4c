//! Every encoding reads back what it wrote, and refuses what is cut, garbled or absurd.

use super::wire::{Protocol, TOO_LARGE};
use super::*;
use proptest::prelude::*;

fn structs() -> impl Strategy<Value = Struct> {
    let leaf = prop_oneof![
        any::<bool>().prop_map(Value::Bool),
        any::<i8>().prop_map(Value::Byte),
        any::<i16>().prop_map(Value::I16),
        any::<i32>().prop_map(Value::I32),
        any::<i64>().prop_map(Value::I64),
        any::<i32>().prop_map(|number| Value::Double((f64::from(number) / 8.0).to_bits())),
        "[\\x00-\\x7fé😀]{0,6}".prop_map(Value::from),
    ];
    let fields = |value| {
        prop::collection::btree_map(-2..40i16, value, 0..5)
            .prop_map(|map| Struct(map.into_iter().collect()))
    };
    let value = leaf.prop_recursive(3, 24, 4, move |inner| {
        prop_oneof![
            fields(inner.clone()).prop_map(Value::Struct),
            (inner.clone(), 0..20usize)
                .prop_map(|(item, n)| Value::List(item.kind(), vec![item; n])),
            inner
                .clone()
                .prop_map(|item| Value::Set(item.kind(), vec![item])),
            (inner.clone(), inner).prop_map(|(key, value)| Value::Map(
                key.kind(),
                value.kind(),
                vec![(key, value)]
            )),
        ]
    });
    fields(value.boxed())
}

proptest! {
    #[test]
    fn each_encoding_reads_back(value in structs()) {
        for protocol in [Protocol::Binary, Protocol::Compact] {
            prop_assert_eq!(&protocol.decode(&protocol.encode(&value)).unwrap(), &value);
        }
        prop_assert_eq!(json::decode(&json::encode(&value)).unwrap(), value);
    }

    #[test]
    fn a_cut_or_garbled_value_is_an_error_and_no_panic(value in structs(), at: usize, byte: u8) {
        for protocol in [Protocol::Binary, Protocol::Compact] {
            let mut bytes = protocol.encode(&value);
            let at = at % bytes.len();
            prop_assert!(protocol.decode(&bytes[..at]).is_err());
            bytes[at] = byte;
            drop(protocol.decode(&bytes));
        }
        let text = json::encode(&value);
        let cut = String::from_utf8_lossy(&text.as_bytes()[..at % text.len()]);
        prop_assert!(json::decode(&cut).is_err());
    }
}

#[test]
fn absurd_sizes_and_depths_are_refused() {
    let huge_text = [11, 0, 1, 0x7f, 0xff, 0xff, 0xff];
    let huge_list = [15, 0, 1, 2, 0x7f, 0xff, 0xff, 0xff];
    for bytes in [&huge_text[..], &huge_list] {
        let error = Protocol::Binary.decode(bytes).unwrap_err();
        assert_eq!(error.code(), Some(TOO_LARGE));
    }
    let deep_binary = Protocol::Binary.decode(&[12, 0, 1].repeat(100_000));
    assert!(deep_binary.unwrap_err().to_string().contains("deep"));
    let deep_json = json::decode(&r#"{"1":{"rec":"#.repeat(100_000));
    assert!(deep_json.unwrap_err().to_string().contains("deep"));
}
