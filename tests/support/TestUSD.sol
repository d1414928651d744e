// SPDX-License-Identifier: UNLICENSED
pragma solidity ^0.8.26;

import {ERC20} from "@openzeppelin/contracts/token/ERC20/ERC20.sol";
import {ERC3009} from "@openzeppelin/contracts/token/ERC20/extensions/draft-ERC3009.sol";
import {EIP712} from "@openzeppelin/contracts/utils/cryptography/EIP712.sol";

/// A worthless EIP-3009 token with six decimals, for local chains only. Anyone may mint it.
/// The token reads nothing that a constructor stores, so the tests can put its code at any address.
contract TestUSD is ERC3009 {
    constructor() ERC20("", "") EIP712("USDC", "2") {}

    function name() public pure override returns (string memory) { return "USDC"; }
    function symbol() public pure override returns (string memory) { return "USDC"; }
    function version() public pure returns (string memory) { return "2"; }
    function decimals() public pure override returns (uint8) { return 6; }
    function mint(address to, uint256 value) public { _mint(to, value); }
}
