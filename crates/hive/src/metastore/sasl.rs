//! Thrift's SASL transport with the GSSAPI mechanism (RFC 4752), in each of Hadoop's three levels
//! of protection.
//!
//! The server proves who it is too. Of the levels that it offers, the strongest is taken.

use rskrb5::crypto::KerberosEtype;
use rskrb5::keytab::EncryptionKey;
use rskrb5::spnego::{self, InitiatorContextOptions, Krb5MechToken, WrapToken};
use txferry_core::{Error, Result};

use super::kerberos::{refusal, ticket_for};
use super::link::{Stream, read_frame, write_frame};
use crate::thrift::wire::fill;

const START: u8 = 1;
const OK: u8 = 2;
const COMPLETE: u8 = 5;
const MUTUAL_REQUIRED: u32 = 0x2000_0000;
const HEADER_BYTES: usize = 16;

/// The numbers are their bits in the server's offer.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Protection {
    Authentication = 1,
    Integrity = 2,
    Privacy = 4,
}

pub struct Session {
    key: EncryptionKey,
    /// Says whose key it is.
    flags: u8,
    protection: Protection,
    sent: u64,
    received: u64,
}

impl Session {
    pub fn negotiate(stream: &mut dyn Stream, principal: &str, host: &str) -> Result<Self> {
        use spnego::{
            CONTEXT_FLAG_CONF, CONTEXT_FLAG_INTEG, CONTEXT_FLAG_MUTUAL, CONTEXT_FLAG_SEQUENCE,
        };
        let wishes = [
            CONTEXT_FLAG_MUTUAL,
            CONTEXT_FLAG_SEQUENCE,
            CONTEXT_FLAG_INTEG,
            CONTEXT_FLAG_CONF,
        ];
        let options = InitiatorContextOptions::new()
            .with_context_flags(wishes)
            .with_ap_option_bits(MUTUAL_REQUIRED);
        let context =
            spnego::init_sec_context(&ticket_for(principal, host)?, options).map_err(refusal)?;
        write_frame(stream, &[START], b"GSSAPI")?;
        let answer = Krb5MechToken::decode(&step(
            stream,
            OK,
            &context.krb5_token.encode().map_err(refusal)?,
        )?);
        let answer = answer
            .and_then(|token| context.verify_ap_rep(token.ap_rep_bytes().unwrap_or_default()))
            .map_err(refusal)?;
        let mut session = Self {
            flags: if answer.subkey.is_some() {
                spnego::GSS_TOKEN_FLAG_ACCEPTOR_SUBKEY
            } else {
                0
            },
            key: answer
                .subkey
                .clone()
                .unwrap_or_else(|| context.session_key.clone()),
            protection: Protection::Integrity,
            sent: context.sequence_number.unwrap_or(0).into(),
            received: answer.sequence_number.unwrap_or(0).into(),
        };
        let offer = session
            .unwrap(step(stream, OK, &[])?)?
            .first()
            .copied()
            .unwrap_or(0);
        let mut levels = [
            Protection::Privacy,
            Protection::Integrity,
            Protection::Authentication,
        ]
        .into_iter();
        let chosen = levels
            .find(|level| offer & *level as u8 != 0)
            .ok_or_else(|| refusal("the server offers no protection"))?;
        let largest = if chosen == Protection::Authentication {
            0
        } else {
            0xff
        };
        step(
            stream,
            COMPLETE,
            &session.wrap(&[chosen as u8, largest, largest, largest])?,
        )?;
        Ok(Self {
            protection: chosen,
            ..session
        })
    }

    pub fn wrap(&mut self, message: &[u8]) -> Result<Vec<u8>> {
        use spnego::{GSS_TOKEN_FLAG_SEALED, GSSAPI_INITIATOR_SEAL_USAGE as USAGE};
        let cipher = KerberosEtype::from_etype_id(self.key.etype)
            .ok_or_else(|| refusal("the key is of an unknown type"))?;
        let mut token = WrapToken::new(self.flags, self.sent).with_payload(message);
        match self.protection {
            Protection::Authentication => return Ok(message.to_vec()),
            Protection::Integrity => {
                token.ec = cipher.hmac_len() as u16;
                token.set_checksum(&self.key, USAGE).map_err(refusal)?;
            }
            Protection::Privacy => {
                let mut confounder = vec![0; cipher.confounder_len()];
                let random = rustls::crypto::aws_lc_rs::default_provider().secure_random;
                random
                    .fill(&mut confounder)
                    .map_err(|_| refusal("the system gives no random numbers"))?;
                token.flags |= GSS_TOKEN_FLAG_SEALED;
                token
                    .encrypt_payload_with_confounder(&self.key, USAGE, &confounder)
                    .map_err(refusal)?;
            }
        }
        self.sent += 1;
        token.encode().map_err(refusal)
    }

    pub fn unwrap(&mut self, mut frame: Vec<u8>) -> Result<Vec<u8>> {
        use spnego::GSSAPI_ACCEPTOR_SEAL_USAGE as USAGE;
        if self.protection == Protection::Authentication {
            return Ok(frame);
        }
        // A sender may rotate what follows the header, and says there by how much.
        if let Some((header, body)) = frame
            .split_at_mut_checked(HEADER_BYTES)
            .filter(|(_, body)| !body.is_empty())
        {
            body.rotate_left(usize::from(u16::from_be_bytes([header[6], header[7]])) % body.len());
            header[6..8].fill(0);
        }
        let token = WrapToken::decode(&frame, true).map_err(refusal)?;
        if token.snd_seq_num != self.received
            || (self.protection == Protection::Privacy && !token.is_sealed())
        {
            return Err(refusal("a message is out of order, or not encrypted"));
        }
        self.received += 1;
        if token.is_sealed() {
            return token.decrypt_payload(&self.key, USAGE).map_err(refusal);
        }
        token.verify(&self.key, USAGE).map_err(refusal)?;
        Ok(token.payload.clone().unwrap_or_default())
    }
}

/// Sends one message of the negotiation, and gives the answer.
fn step(stream: &mut dyn Stream, status: u8, message: &[u8]) -> Result<Vec<u8>> {
    write_frame(stream, &[status], message)?;
    let mut answered = [0];
    fill(stream, &mut answered)?;
    let answer = read_frame(stream)?;
    let refused = || -> Error {
        refusal(format!(
            "the server says {:?}",
            String::from_utf8_lossy(&answer)
        ))
    };
    if [OK, COMPLETE].contains(&answered[0]) {
        Ok(answer)
    } else {
        Err(refused())
    }
}
