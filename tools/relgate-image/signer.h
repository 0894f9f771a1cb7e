/* SPDX-License-Identifier: Apache-2.0 */
/* Certificates and keys in PEM files, and signatures on modules. */
#ifndef IMAGE_SIGNER_H
#define IMAGE_SIGNER_H

#include <openssl/x509.h>

#include "lib/base/base.h"

struct signer {
	X509 *certificate;
	EVP_PKEY *key;
};

/**
 * certificates_load() - load every certificate in a PEM file
 * @path: the file
 * @out: the certificates are appended, and the caller frees them
 *
 * Return: 0; -EINVAL if there is none or one is malformed; or a read error.
 */
int certificates_load(const char *path, STACK_OF(X509) * out);

/**
 * signer_load() - load a certificate and its private key
 * @signer: zeroed; call signer_free() even after an error
 * @certificate: path of a PEM file, whose first certificate is used
 * @key: path of a PEM private key
 *
 * Return: 0; -EINVAL if a file is malformed or the two do not match; or a read
 * error.
 */
int signer_load(struct signer *signer, const char *certificate,
		const char *key);

/**
 * signer_free() - free the certificate and the key
 * @signer: the signer, which may be zeroed
 */
void signer_free(struct signer *signer);

/**
 * module_is_signed() - test for a module signature, without verifying it
 * @module: an uncompressed kernel module
 *
 * Return: whether @module ends with the kernel's signature marker.
 */
bool module_is_signed(struct rg_span module);

/**
 * signer_sign_module() - append a deterministic PKCS #7 module signature
 * @signer: an RSA key and its certificate
 * @module: an uncompressed kernel module
 *
 * Return: 0, or -EINVAL if the key is not RSA or signing fails.
 */
int signer_sign_module(const struct signer *signer, struct rg_buf *module);

#endif
